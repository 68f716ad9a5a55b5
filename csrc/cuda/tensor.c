#include "cuda/tensor.h"

#include <stdlib.h>

size_t hw_spec_size(const hw_spec *spec) {
    size_t size = spec->dtype.size;
    for (int i = 0; i < spec->dimensions; i++)
        size *= (size_t)spec->shape[i];
    return size;
}

static hw_tensor *new_tensor_struct(hw_device *gpu, const hw_spec *spec, hw_error *error) {
    hw_tensor *tensor = calloc(1, sizeof *tensor + (size_t)spec->dimensions * sizeof(int64_t));
    if (!tensor) {
        hw_fail_host_full(error);
        return NULL;
    }
    hw_atomic_store(&tensor->references, 1);
    tensor->gpu = gpu;
    tensor->size = hw_spec_size(spec);
    tensor->spec = (hw_spec){spec->dtype, spec->dimensions, tensor->shape};
    for (int i = 0; i < spec->dimensions; i++)
        tensor->shape[i] = spec->shape[i];
    return tensor;
}

static void explain_out_of_memory(const hw_device *gpu, size_t size, hw_error *error) {
    size_t free_bytes = 0, total_bytes = 0;
    if (HW_CUDA(error, cudaMemGetInfo, &free_bytes, &total_bytes))
        hw_fail(error, HW_ERROR_GPU_FULL,
                "cuda:%d is out of memory: %.1f MiB are needed, and %.1f of its %.1f MiB are free",
                gpu->index, (double)size / HW_MIB, (double)free_bytes / HW_MIB,
                (double)total_bytes / HW_MIB);
}

hw_tensor *hw_tensor_allocate(hw_device *gpu, const hw_spec *spec, hw_error *error) {
    hw_tensor *tensor = new_tensor_struct(gpu, spec, error);
    if (!tensor || tensor->size == 0)
        return tensor;
    tensor->block = hw_pool_allocate(&gpu->pool, tensor->size, error);
    if (tensor->block) {
        tensor->data = tensor->block->data;
        return tensor;
    }
    if (error->kind == HW_ERROR_GPU_FULL)
        explain_out_of_memory(gpu, tensor->size, error);
    free(tensor);
    return NULL;
}

hw_tensor *hw_tensor_from_external(int index, const hw_spec *spec, hw_external_memory external,
                                   hw_error *error) {
    hw_device *gpu = hw_device_get(index, error);
    hw_device_guard guard;
    if (!gpu || !hw_device_enter(gpu, &guard, error))
        return NULL;
    hw_fence filled = 0;
    bool ok = hw_device_leave(&guard, hw_device_record_fence(gpu, &filled, error), error);
    hw_tensor *tensor = ok ? new_tensor_struct(gpu, spec, error) : NULL;
    if (!tensor)
        return NULL;
    tensor->data = tensor->size > 0 ? external.data : NULL;
    tensor->filled = filled;
    tensor->external = external;
    hw_atomic_store(&tensor->shared, 1);
    return tensor;
}

void hw_tensor_destroy(hw_tensor *tensor) {
    if (!hw_runtime_forked()) {
        if (tensor->block)
            hw_pool_free(&tensor->gpu->pool, tensor->block);
        if (tensor->external.release)
            tensor->external.release(tensor->external.owner);
    }
    free(tensor);
}

void hw_tensor_release(hw_tensor *tensor) {
    if (tensor && hw_tensor_drop_reference(tensor))
        hw_tensor_destroy(tensor);
}

bool hw_tensor_wait_until_filled(const hw_tensor *tensor, hw_stream stream, hw_error *error) {
    hw_device_guard guard;
    if (!hw_device_enter(tensor->gpu, &guard, error))
        return false;
    return hw_device_leave(
        &guard, hw_device_wait_for_fence(tensor->gpu, tensor->filled, stream, error), error);
}
