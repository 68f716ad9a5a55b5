/* Asks NVIDIA's libraries whether a card is sound. */
#ifndef HW_DETECT_HEALTH_H
#define HW_DETECT_HEALTH_H

#include "decode/gpu_health.h"

/* After hw_nvml_start: the card with NVML's index. A call that is missing, unsupported or forbidden
 * leaves only its own fact unknown. `validate_inforom` has the card read its flash, which is slow.
 */
hw_gpu_health hw_nvml_health(unsigned index, bool validate_inforom);

typedef struct {
    /* The call that failed, with the driver's code, or HW_NO_LIBRARY if the driver has no such
     * call. NULL if all succeeded. */
    const char *failed_call;
    int code;
    /* Whether what was read back is what was written. */
    bool intact;
} hw_cuda_proof;

/* Makes a context on the device that CUDA numbers `ordinal`, writes its memory and reads it back.
 * This starts CUDA and frees nothing on the card, so it is for a process made for the purpose. */
hw_cuda_proof hw_cuda_prove(int ordinal);
/* A word for a code that is about one card, such as "out-of-memory"; else NULL. */
const char *hw_cuda_card_fault(int code);

#endif
