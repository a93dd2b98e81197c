/* The Python bindings. They take addresses, not tensors, so they are not tied to a PyTorch build. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "kernels.h"
#include "parallel.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

struct openmp openmp;

/* The build defines BUILT_<name> for every variant: as its address, or as NULL if it was left out. */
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

static void offer(const char *name, const struct kernels *kernels) {
    if (kernels) usable[usable_count].name = name, usable[usable_count++].kernels = kernels;
}

static void find_usable(void) {
#define OFFER(variant) offer(#variant, BUILT_##variant)
    usable_count = 0;
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    const int has_avx2 = HAS("avx2") && HAS("fma");
    const int has_avx512 = has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl") && HAS("avx512dq");
    const int has_vnni = has_avx512 && HAS("avx512vnni"), has_bf16 = has_vnni && HAS("avx512bf16");
    /* Intel's BF16 dot product has half the peak of its float32 multiply-add. Timing the two here
     * would make the choice, and so the logits and the keys of stored KV, depend on the load. */
    const int bf16_is_faster = !__builtin_cpu_is("intel");
    if (has_vnni && may_use_amx()) OFFER(amx);
    if (has_bf16 && bf16_is_faster) OFFER(avx512_bf16);
    if (has_vnni) OFFER(avx512_vnni);
    if (has_avx512) OFFER(avx512);
    if (has_bf16 && !bf16_is_faster) OFFER(avx512_bf16);
    enum { AVX_VNNI = 4 };
    if (has_avx2 && has_feature(1, EAX, AVX_VNNI)) OFFER(avx2_vnni);
    if (has_avx2) OFFER(avx2);
#endif
#if defined(__aarch64__)
#if defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) OFFER(neon_dot);
#elif defined(__APPLE__)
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

static PyObject *use_openmp(PyObject *self, PyObject *args) {
    unsigned long long at[4];
    if (!PyArg_ParseTuple(args, "KKKK", at, at + 1, at + 2, at + 3)) return NULL;
    openmp = (struct openmp){(void *)at[0], (void *)at[1], (void *)at[2], (void *)at[3]};
    Py_RETURN_NONE;
}

_Static_assert(sizeof(count) == 8, "a job's fields take eight bytes each");

/* Reads the arguments `(variant, threads, *fields)`. Returns 0 with an exception set if they are wrong. */
static int read_job(PyObject *const *args, Py_ssize_t given, void *job, size_t size, int *variant, int *threads) {
    if (given != 2 + (Py_ssize_t)(size / 8)) {
        PyErr_Format(PyExc_TypeError, "the kernel takes %zu fields, not %zd", size / 8, given - 2);
        return 0;
    }
    for (Py_ssize_t i = 2; i < given; i++) {
        union { count integer; float real; } field = {0};
        if (PyFloat_CheckExact(args[i])) field.real = PyFloat_AsDouble(args[i]);
        else field.integer = PyLong_AsSsize_t(args[i]);
        memcpy((char *)job + 8 * (i - 2), &field, 8);
    }
    *variant = PyLong_AsLong(args[0]), *threads = PyLong_AsLong(args[1]);
    if (!PyErr_Occurred() && (*variant < 0 || *variant >= usable_count || *threads < 1))
        PyErr_Format(PyExc_ValueError, "no variant %d on %d threads", *variant, *threads);
    return !PyErr_Occurred();
}

/* Defines the Python function that runs a kernel without the GIL. */
#define FUNCTION(name, type)                                                          \
    static PyObject *name(PyObject *self, PyObject *const *args, Py_ssize_t given) {  \
        struct type job;                                                              \
        int variant, threads, status;                                                 \
        if (!read_job(args, given, &job, sizeof job, &variant, &threads)) return NULL; \
        Py_BEGIN_ALLOW_THREADS status = usable[variant].kernels->name(&job, threads); \
        Py_END_ALLOW_THREADS if (status) return PyErr_NoMemory();                     \
        Py_RETURN_NONE;                                                               \
    }
EACH_KERNEL(FUNCTION)

#define METHOD(name, type) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL},
static PyMethodDef methods[] = {
    {"variants", variants, METH_NOARGS, "The instruction sets that this processor runs, fastest first."},
    {"use_openmp", use_openmp, METH_VARARGS, "Take the addresses of the functions in `struct openmp`."},
    EACH_KERNEL(METHOD){NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    find_usable();
    return PyModule_Create(&definition);
}
