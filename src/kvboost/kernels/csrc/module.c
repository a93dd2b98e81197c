/* The Python bindings. They take addresses, not tensors, so they are not tied to a PyTorch build. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

/* The build defines HAS_<name> for those of the newer variants that the compiler could make. */
extern const struct kernels amx, avx512_bf16, avx512_vnni, avx512, avx2_vnni, avx2, neon_dot, neon, portable;

/* The variants that this processor can run, fastest first. */
static struct {
    const char *name;
    const struct kernels *kernels;
} usable[7];
static int usable_count;

#if defined(__x86_64__)
enum { EAX, EBX, ECX, EDX };

/* Reads a feature flag that older compilers have no name for. */
static int has_feature(unsigned subleaf, int in_register, int bit) {
    unsigned r[4];
    return __get_cpuid_count(7, subleaf, r + EAX, r + EBX, r + ECX, r + EDX) && r[in_register] >> bit & 1;
}

/* Linux lets a process use the tile registers only once it has asked for them. */
static int may_use_amx(void) {
#if defined(__linux__)
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18, AMX_BF16 = 22, AMX_TILE = 24, AMX_INT8 = 25 };
    return has_feature(0, EDX, AMX_BF16) && has_feature(0, EDX, AMX_TILE) && has_feature(0, EDX, AMX_INT8) &&
           !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#else
    return 0;
#endif
}
#endif

static void find_usable(void) {
#define OFFER(variant) (usable[usable_count].name = #variant, usable[usable_count++].kernels = &variant)
    usable_count = 0;
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    const int has_avx2 = HAS("avx2") && HAS("fma");
    const int has_avx512 = has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl") && HAS("avx512dq");
    const int has_vnni = has_avx512 && HAS("avx512vnni"), has_bf16 = has_vnni && HAS("avx512bf16");
    /* Intel's BF16 dot product has half the peak of its float32 multiply-add. Timing the two here
     * would make the choice, and so the logits and the keys of stored KV, depend on the load. */
    const int bf16_is_faster = !__builtin_cpu_is("intel");
#if defined(HAS_amx)
    if (has_vnni && may_use_amx()) OFFER(amx);
#endif
    if (has_bf16 && bf16_is_faster) OFFER(avx512_bf16);
    if (has_vnni) OFFER(avx512_vnni);
    if (has_avx512) OFFER(avx512);
    if (has_bf16 && !bf16_is_faster) OFFER(avx512_bf16);
#if defined(HAS_avx2_vnni)
    enum { AVX_VNNI = 4 };
    if (has_avx2 && has_feature(1, EAX, AVX_VNNI)) OFFER(avx2_vnni);
#endif
    if (has_avx2) OFFER(avx2);
#endif
#if defined(__aarch64__)
#if defined(HAS_neon_dot) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) OFFER(neon_dot);
#elif defined(HAS_neon_dot) && defined(__APPLE__)
    OFFER(neon_dot);
#endif
    OFFER(neon);
#else
    OFFER(portable);
#endif
}

static PyObject *variants(PyObject *self, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (int i = 0; names && i < usable_count; i++) {
        PyObject *name = PyUnicode_FromString(usable[i].name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static int address(PyObject *number, void *pointer) {
    void *value = PyLong_AsVoidPtr(number);
    memcpy(pointer, &value, sizeof value);
    return !PyErr_Occurred();
}

/* Defines `name(variant, threads, *fields)`, which runs the kernel without the GIL. */
#define KERNEL(name, type, format, ...)                                                        \
    static PyObject *name(PyObject *self, PyObject *args) {                                    \
        struct type job;                                                                       \
        int variant, threads, status;                                                          \
        if (!PyArg_ParseTuple(args, "ii" format, &variant, &threads, __VA_ARGS__)) return NULL; \
        if (variant < 0 || variant >= usable_count || threads < 1)                             \
            return PyErr_Format(PyExc_ValueError, "no variant %d on %d threads", variant, threads); \
        Py_BEGIN_ALLOW_THREADS status = usable[variant].kernels->name(&job, threads);          \
        Py_END_ALLOW_THREADS if (status) return PyErr_NoMemory();                              \
        Py_RETURN_NONE;                                                                        \
    }
#define AT(field) address, &job.field

/* Groups of fields, and their formats. */
#define HEADS(h) AT(h.data), &job.h.row_stride, &job.h.head_stride
#define MATRIX(m) AT(m.weight), AT(m.bias), &job.m.depth, &job.m.columns, &job.m.format, AT(m.quant_format)
#define POOL(a)                                                                                   \
    AT(a keys), AT(a values), AT(a table), AT(a base), AT(a index), AT(a score_index),            \
        AT(a attention_scores), &job.a rows, &job.a heads, &job.a kv_heads, &job.a head_dim,      \
        &job.a slots, &job.a scores_stride, &job.a window, &job.a scale, AT(a sinks), &job.a cap, \
        AT(a state), &job.a first, &job.a last, &job.a scoring_pass
#define TOKENS(first, second)                                                                   \
    AT(pool), AT(first), AT(second), AT(cos), AT(sin), &job.layers, &job.kv_heads, &job.slots, \
        &job.head_dim, &job.tokens, &job.half
#define TOKENS_ "O&O&O&O&O&nnnnnn"
#define HEADS_ "O&nn"
#define MATRIX_ "O&O&nnnO&"
#define POOL_ "O&O&O&O&O&O&O&nnnnnnnfO&fO&nnn"

KERNEL(linear, linear, "O&O&nn" MATRIX_ MATRIX_ MATRIX_, AT(x), AT(out), &job.rows, &job.x_stride,
       MATRIX(parts[0]), MATRIX(parts[1]), MATRIX(parts[2]))
KERNEL(rms_norm, rowwise, "O&O&O&nnf", AT(x), AT(weight), AT(out), &job.rows, &job.width, &job.epsilon)
KERNEL(silu, rowwise, "O&O&O&nn", AT(x), AT(weight), AT(out), &job.rows, &job.width)
KERNEL(attend, attention, HEADS_ HEADS_ HEADS_ "O&" POOL_, HEADS(q), HEADS(k), HEADS(v), AT(out), POOL())
KERNEL(dense, dense, "O&O&O&O&O&nO&O&f" MATRIX_ MATRIX_ MATRIX_ MATRIX_ MATRIX_ MATRIX_ MATRIX_ POOL_,
       AT(x), AT(cos), AT(sin), AT(narrow), AT(wide), &job.only_kv, AT(first_norm), AT(second_norm), &job.epsilon,
       MATRIX(q), MATRIX(k), MATRIX(v), MATRIX(o), MATRIX(gate), MATRIX(up), MATRIX(down), POOL(attention.))
KERNEL(move, move, TOKENS_, TOKENS(source, target))
KERNEL(sum_groups, grouped, TOKENS_ "O&n", TOKENS(slot, group), AT(vectors), &job.groups)
KERNEL(shift_groups, grouped, TOKENS_ "O&n", TOKENS(slot, group), AT(vectors), &job.groups)
KERNEL(probe, probe, "O&nnO&", AT(data), &job.size, &job.rounds, AT(out))

static PyMethodDef methods[] = {
    {"variants", variants, METH_NOARGS, "The instruction sets that this processor runs, fastest first."},
    {"linear", linear, METH_VARARGS, NULL},
    {"rms_norm", rms_norm, METH_VARARGS, NULL},
    {"silu", silu, METH_VARARGS, NULL},
    {"attend", attend, METH_VARARGS, NULL},
    {"dense", dense, METH_VARARGS, NULL},
    {"move", move, METH_VARARGS, NULL},
    {"sum_groups", sum_groups, METH_VARARGS, NULL},
    {"shift_groups", shift_groups, METH_VARARGS, NULL},
    {"probe", probe, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    find_usable();
    return PyModule_Create(&definition);
}
