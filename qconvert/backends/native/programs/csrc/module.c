// The extension module qconvert.backends.native.programs._kernels. _kernels.pyi describes it.
#include <Python.h>

#include "isa.h"
#include "recurrent.h"
#include "run.h"
#include "sizes.h"

enum { MOST_THREADS = 4096 };
enum { BYTES_PER_BAG_TASK = 1 << 16 };

static const Isa *isas[MOST_ISAS];
static int isa_count;

static PyObject *describe_isas(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *list = PyList_New(isa_count);
    for (int i = 0; list && i < isa_count; i++) {
        const Isa *isa = isas[i];
        PyObject *item = Py_BuildValue("siiiiiiii", isa->name, isa->lanes, isa->depth, isa->turn_depth,
                                       isa->depthwise_depth, isa->tile_rows, isa->tile_vectors, isa->input_bytes,
                                       isa->input_offset);
        if (!item || PyList_SetItem(list, i, item)) Py_CLEAR(list);
    }
    return list;
}

static PyObject *struct_sizes(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
#define SIZE(type) #type, (int)sizeof(type)
    return Py_BuildValue("{sisisisisisi}", SIZE(Instruction), SIZE(Program), SIZE(SizeOperation), SIZE(Template),
                         SIZE(Table), SIZE(Torch));
}

static PyObject *opcode(PyObject *module, PyObject *args) {
    (void)module;
    const char *name;
    int parameter_bytes;
    if (!PyArg_ParseTuple(args, "si", &name, &parameter_bytes)) return NULL;
    for (int i = 0; i < isa_plain.kernel_count; i++)
        if (!strcmp(isa_plain.kernels[i].name, name) && isa_plain.kernels[i].parameter_bytes == parameter_bytes)
            return PyLong_FromLong(i);
    return PyLong_FromLong(-1);
}

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static const Isa *isa_numbered(int64_t number) {
    return require(0 <= number && number < isa_count, "the CPU lacks this instruction set") ? isas[number] : NULL;
}

// Memory as Python gives it: a tuple of an address and a size in bytes.
typedef struct {
    void *address;
    int64_t bytes;
} Memory;

static int read_memory(PyObject *pair, void *result) {
    if (!require(PyTuple_Check(pair) && PyTuple_Size(pair) == 2, "memory is an address and a size")) return 0;
    Memory *memory = result;
    memory->address = PyLong_AsVoidPtr(PyTuple_GetItem(pair, 0));
    memory->bytes = PyLong_AsLongLong(PyTuple_GetItem(pair, 1));
    return !PyErr_Occurred();
}

static int read_address(PyObject *number, void *result) {
    *(void **)result = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

// Returns false, with or without an exception, unless the groups are tuples of the template's lengths.
static bool read_inputs(const Template *template, PyObject *groups, int64_t *inputs) {
    if (PyList_Size(groups) != template->input_groups) return false;
    for (int64_t group = 0; group < template->input_groups; group++) {
        PyObject *sizes = PyList_GetItem(groups, group);
        if (PyTuple_Size(sizes) != template->group_lengths[group]) return false;
        for (int64_t i = 0; i < template->group_lengths[group]; i++)
            *inputs++ = PyLong_AsLongLong(PyTuple_GetItem(sizes, i));
    }
    return !PyErr_Occurred();
}

static PyObject *tuple_of(const int64_t *numbers, int64_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (int64_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, i, number)) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *results_of(const Template *template, const int64_t *words) {
    PyObject *list = PyList_New(template->result_groups);
    const int64_t *next = words + template->first_result, *lengths = template->group_lengths + template->input_groups;
    for (int64_t group = 0; list && group < template->result_groups; next += lengths[group++]) {
        PyObject *tuple = tuple_of(next, lengths[group]);
        if (!tuple || PyList_SetItem(list, group, tuple)) Py_CLEAR(list);
    }
    return list;
}

static PyObject *reshape(PyObject *module, PyObject *args) {
    (void)module;
    const Template *template;
    PyObject *groups;
    long long threads;
    if (!PyArg_ParseTuple(args, "O&O!L", read_address, &template, &PyList_Type, &groups, &threads)) return NULL;
    if (!require(threads > 0, "the number of threads must be positive")) return NULL;
    const Py_ssize_t bytes = template->word_count * sizeof(int64_t);
    PyObject *program = PyByteArray_FromStringAndSize((const char *)template->words, bytes);
    if (!program) return NULL;
    int64_t *words = (int64_t *)PyByteArray_AsString(program);
    words[template->first_input] = min(threads, MOST_THREADS);
    if (read_inputs(template, groups, words + template->first_input + 1) && derive_sizes(template, words))
        return Py_BuildValue("NN", program, results_of(template, words));
    Py_DECREF(program);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

// Checks the size of each buffer against what the program will touch.
static bool read_externals(const Program *program, PyObject *list, uintptr_t *addresses) {
    if (!require(PyList_Size(list) == program->externals, "the program takes another number of buffers")) return false;
    for (Py_ssize_t i = 0; i < program->externals; i++) {
        Memory memory;
        if (!read_memory(PyList_GetItem(list, i), &memory)) return false;
        const bool fits = memory.address && memory.bytes / program->slices >= external_bytes(program)[i];
        if (!require(fits, "a buffer is too small")) return false;
        addresses[i] = (uintptr_t)memory.address;
    }
    return true;
}

static PyObject *threads_failed(void) {
    PyErr_SetString(PyExc_RuntimeError, "torch could not run its threads");
    return NULL;
}

static PyObject *run(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *sized, *externals;
    Memory workspace, seconds = {0};
    Run call;
    if (!PyArg_ParseTuple(args, "YO!O&O&|O&", &sized, &PyList_Type, &externals, read_memory, &workspace, read_address,
                          &call.parallel_for, read_memory, &seconds))
        return NULL;
    const Program *program = call.program = (const Program *)PyByteArray_AsString(sized);
    if (!(call.isa = isa_numbered(program->isa))) return NULL;
    if (!require(call.parallel_for || program->threads == 1, "several threads need torch's")) return NULL;
    if ((call.seconds = seconds.address) &&
        !require(seconds.bytes / (int64_t)sizeof(double) >= program->length, "a buffer is too small"))
        return NULL;
    if (workspace.bytes < workspace_bytes(program)) return PyLong_FromLongLong(workspace_bytes(program));

    uintptr_t *addresses = PyMem_Malloc((size_t)program->externals * sizeof *addresses);
    if (!addresses) return PyErr_NoMemory();
    call.workspace = workspace.address;
    call.externals = addresses;
    bool succeeded = read_externals(program, externals, addresses);
    if (succeeded) {
        PyThreadState *state = PyEval_SaveThread();  // releases the GIL
        succeeded = run_program(&call);
        PyEval_RestoreThread(state);
        if (!succeeded) threads_failed();
    }
    PyMem_Free(addresses);
    return succeeded ? PyLong_FromLong(0) : NULL;
}

static bool are_valid(const Bags *op, int64_t lowest_index) {
    bool is_valid = true;
    for (int64_t i = 0; i < op->index_count; i++)
        is_valid &= op->indices[i] >= lowest_index && op->indices[i] < op->table->rows;
    for (int64_t bag = 0; bag < op->bags; bag++) {
        const int64_t begin = op->offsets[bag], end = bag_end(op, bag);
        is_valid &= 0 <= begin && begin <= end && end <= op->index_count;
    }
    return is_valid && (!op->bags || op->offsets[0] == 0);
}

static PyObject *sum_bags(PyObject *module, PyObject *args) {
    (void)module;
    const Table *table;
    Memory indices, offsets, weights, output;
    long long isa_number;
    int is_pruned;
    ParallelFor parallel_for;
    if (!PyArg_ParseTuple(args, "LO&O&O&O&O&pO&", &isa_number, read_address, &table, read_memory, &indices, read_memory,
                          &offsets, read_memory, &weights, read_memory, &output, &is_pruned, read_address,
                          &parallel_for))
        return NULL;
    const Isa *isa = isa_numbered(isa_number);
    if (!isa || !require(table->columns > 0, "the table has no columns")) return NULL;
    Bags op = {table, indices.address, offsets.address, weights.address, output.address,
               .index_count = indices.bytes / (int64_t)sizeof(int64_t),
               .offset_count = offsets.bytes / (int64_t)sizeof(int64_t),
               .bags = output.bytes / (int64_t)sizeof(float) / table->columns};
    const bool has_weights = !op.weights || weights.bytes / (int64_t)sizeof(float) >= op.index_count;
    if (!require(op.bags <= op.offset_count && has_weights, "a buffer is too small")) return NULL;
    if (!are_valid(&op, is_pruned ? -1 : 0)) Py_RETURN_FALSE;

    const int64_t grain = BYTES_PER_BAG_TASK / ((op.index_count / max(op.bags, 1) + 1) * table->columns) + 1;
    PyThreadState *state = PyEval_SaveThread();
    int32_t failure = 0;
    if (parallel_for) failure = parallel_for(0, op.bags, grain, isa->sum_bags, &op);
    else isa->sum_bags(0, op.bags, &op);
    PyEval_RestoreThread(state);
    return failure ? threads_failed() : Py_NewRef(Py_True);
}

static PyObject *recurrent(PyObject *module, PyObject *args) {
    (void)module;
    Recurrent op;
    Memory batch_sizes, from_input, output, hidden, cell;
    long long hidden_size, threads;
    int is_reversed;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&LLp", read_address, &op.torch, read_address, &op.product, read_memory,
                          &batch_sizes, read_memory, &from_input, read_memory, &output, read_memory, &hidden,
                          read_memory, &cell, &hidden_size, &threads, &is_reversed))
        return NULL;
    if (!(op.isa = isa_numbered(((const Program *)op.product->words)->isa))) return NULL;
    const bool takes_a_matrix = op.product->input_groups == 2 && op.product->group_lengths[0] == 2;
    if (!require(takes_a_matrix && hidden_size > 0 && threads > 0, "the product does not fit")) return NULL;
    const bool cell_fits = !cell.address || cell.bytes >= hidden.bytes;
    const bool input_fits = from_input.bytes / (cell.address ? 4 : 3) >= output.bytes;
    if (!require(cell_fits && input_fits, "a buffer is too small")) return NULL;
    op.batch_sizes = batch_sizes.address, op.time_steps = batch_sizes.bytes / (int64_t)sizeof(int64_t);
    op.from_input = from_input.address, op.output = output.address, op.hidden = hidden.address, op.cell = cell.address;
    op.rows = output.bytes / (int64_t)sizeof(float) / hidden_size;
    op.batch = hidden.bytes / (int64_t)sizeof(float) / hidden_size;
    op.hidden_size = hidden_size, op.threads = min(threads, MOST_THREADS), op.is_reversed = is_reversed;

    PyThreadState *state = PyEval_SaveThread();
    const bool succeeded = run_recurrent(&op);
    PyEval_RestoreThread(state);
    return PyBool_FromLong(succeeded);
}

static PyMethodDef methods[] = {
    {"isas", describe_isas, METH_NOARGS, NULL},
    {"struct_sizes", struct_sizes, METH_NOARGS, NULL},
    {"opcode", opcode, METH_VARARGS, NULL},
    {"reshape", reshape, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {"sum_bags", sum_bags, METH_VARARGS, NULL},
    {"recurrent", recurrent, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    isa_count = find_isas(isas);
    return PyModuleDef_Init(&definition);
}
