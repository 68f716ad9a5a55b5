/* A fast check for installed Python packages that add an accelerator backend to torch. */
#ifndef HW_DETECT_BACKENDS_H
#define HW_DETECT_BACKENDS_H

#include <stdbool.h>

/* X(package, its kind of accelerator). These support accelerators that torch's own builds do not.
 * The list is the one that transformers 5.27 checks, plus JAX's libtpu and Microsoft's DirectML. */
#define HW_BACKEND_PACKAGES(X)                                                                     \
    X("libtpu", "tpu")                                                                             \
    X("torch_xla", "tpu")                                                                          \
    X("torch_npu", "npu")                                                                          \
    X("habana_frameworks", "hpu")                                                                  \
    X("torch_neuronx", "neuron")                                                                   \
    X("torch_mlu", "mlu")                                                                          \
    X("torch_musa", "musa")                                                                        \
    X("torch_sdaa", "sdaa")                                                                        \
    X("torch_supa", "supa")                                                                        \
    X("torch_directml", "directml")

/* Whether a folder of Python's path has one of those packages, or a ROCm or XPU build of torch.
 * With `or_cuda`, a CUDA build counts too. */
bool hw_folder_has_backend(const char *folder, bool or_cuda);

#endif
