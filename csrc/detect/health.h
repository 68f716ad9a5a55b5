/* Checks a card's health through NVML and the CUDA driver. */
#ifndef HW_DETECT_HEALTH_H
#define HW_DETECT_HEALTH_H

#include "decode/gpu_health.h"

/* Reads the health of the card with NVML index `index`; call hw_nvml_start first. A call that is
 * missing, unsupported or forbidden leaves only its own reading unknown. `validate_inforom` makes
 * the card read its flash, which is slow. */
hw_gpu_health hw_nvml_health(unsigned index, bool validate_inforom);

/* Whether NVML's code means that a reading is unsupported, or that this user may not take it. */
bool hw_nvml_is_unavailable(int code);

typedef struct {
    /* The name of the call that failed, or NULL if all succeeded. `code` is the driver's error
     * code, or HW_NO_LIBRARY if the driver has no such function. */
    const char *failed_call;
    int code;
    /* Whether the bytes read back equal the bytes written. */
    bool intact;
} hw_cuda_proof;

/* Proves that CUDA device `ordinal` works: creates a context, writes to its memory and reads it
 * back. This initialises CUDA and frees nothing on the card, so call it only in a dedicated child
 * process. */
hw_cuda_proof hw_cuda_prove(int ordinal);
/* A name such as "out-of-memory" for an error code that concerns one card, or NULL for other
 * codes. */
const char *hw_cuda_card_fault(int code);

#endif
