// The devices behind both doubles. All functions need control.h's lock, and
// return 0 or one of the vendor's codes.
#pragma once
#include <stddef.h>
#include <stdint.h>

// Each vendor's file defines these.
extern const struct codes {
	int invalid, no_context, wrong_context, no_device, no_memory, registered, not_registered;
} codes;

// Handles are never freed, so that a stale one is recognised.
struct context { int device, refs; };

enum { PENDING = -1 };

// Work is queued on a stream. step returns PENDING or the work's result.
struct work {
	struct work *next;
	int (*step)(struct work *);
	uint64_t addr; // on the device
	void *host;
	size_t size;
	int to_device;
};

struct stream {
	struct stream *next;
	struct context *context;
	struct work *queue;
	int destroyed, error; // an error stays with its stream
};

// A new thread has no context.
extern __thread struct context *current;

int device_count(void);
int current_device(void);
int need_context(void);
int context_set(struct context *);
int context_release(struct context *);

int memory_alloc(uint64_t *addr, size_t size);
int memory_free(uint64_t addr);
void memory_release_context(struct context *);
// Returns the bytes behind a range of the current device's memory, or NULL after a violation.
uint8_t *memory_at(uint64_t addr, size_t size);
int copy_step(struct work *);

int host_register(void *p, size_t size);
int host_unregister(void *p);
int host_is_registered(const void *p, size_t size);

int stream_create(struct stream **);
int stream_destroy(struct stream *, int force);
int stream_queue(struct stream *, struct work *); // takes the work, which comes from malloc
int stream_queue_copy(struct stream *, struct work);
int stream_synchronize(struct stream *);
int stream_query(struct stream *, int *busy);
void stream_release_context(struct context *);
// Reports whether queued work uses a range of device or host addresses.
int stream_uses(uint64_t addr, size_t size);
