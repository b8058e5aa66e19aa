// The prototypes of the CUDA driver API, as calls through an address from dlsym:
// Go cannot call a C function pointer.
#include <stddef.h>
#include <stdint.h>

#define CALL(...) ((int (*)(__VA_ARGS__))f)

static inline int cu_init(void *f) { return CALL(unsigned)(0); }
static inline int cu_get_int(void *f, int *out) { return CALL(int *)(out); }
static inline int cu_get_error_text(void *f, int code, const char **out) { return CALL(int, const char **)(code, out); }
static inline int cu_device_get(void *f, int *dev, int ordinal) { return CALL(int *, int)(dev, ordinal); }
static inline int cu_ctx_retain(void *f, void **ctx, int dev) { return CALL(void **, int)(ctx, dev); }
static inline int cu_ctx_release(void *f, int dev) { return CALL(int)(dev); }
static inline int cu_with_handle(void *f, void *handle) { return CALL(void *)(handle); }
static inline int cu_stream_create(void *f, void **stream, unsigned flags) { return CALL(void **, unsigned)(stream, flags); }
static inline int cu_mem_alloc(void *f, uint64_t *addr, size_t n) { return CALL(uint64_t *, size_t)(addr, n); }
static inline int cu_mem_free(void *f, uint64_t addr) { return CALL(uint64_t)(addr); }

// Host memory is passed as bytes, which tells cgo that it holds no Go pointers.
static inline int cu_host_register(void *f, uint8_t *p, size_t n, unsigned flags) { return CALL(void *, size_t, unsigned)(p, n, flags); }
static inline int cu_host_unregister(void *f, uint8_t *p) { return CALL(void *)(p); }

static inline int cu_copy_to_device(void *f, uint64_t dst, const uint8_t *src, size_t n, void *stream) {
	return CALL(uint64_t, const void *, size_t, void *)(dst, src, n, stream);
}

static inline int cu_copy_to_host(void *f, uint8_t *dst, uint64_t src, size_t n, void *stream) {
	return CALL(void *, uint64_t, size_t, void *)(dst, src, n, stream);
}
