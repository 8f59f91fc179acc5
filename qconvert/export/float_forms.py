from torch.export import ExportedProgram
def rewritten(program: ExportedProgram) -> ExportedProgram:
    return program
