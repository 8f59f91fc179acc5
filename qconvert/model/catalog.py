def unsupported_operators(program):
    return []
