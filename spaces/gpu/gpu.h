/*
 * The code that the CUDA and HIP modules share. A module consists of this directory's files and one file that
 * defines the driver_ functions, which only bind the vendor's API.
 *
 * An int result is the vendor's error code, and 0 is success. Devices share one address space. A NULL stream is the
 * default stream, which synchronizes implicitly with every blocking stream of its device.
 */
#ifndef STOWAGE_SPACES_GPU_GPU_H
#define STOWAGE_SPACES_GPU_GPU_H

#include <stdatomic.h>
#include <stowage/space_ops.h>

/* The vendor's interface */

enum gpu_error_kind {
    GPU_ERROR_OTHER,
    GPU_ERROR_OUT_OF_MEMORY,
    GPU_ERROR_CAPTURING,    /* The default stream is unusable because a blocking stream is being captured. */
    GPU_ERROR_STICKY,       /* Every later call on the device fails. */
    GPU_ERROR_DEINITIALIZED /* The driver has shut down at process exit. */
};

struct gpu_capabilities {
    bool has_managed_memory;
    bool has_memory_hints; /* The device accepts prefetch and advice for managed memory. */
};

/* Callbacks to a profiler or memory checker that is attached to the process. */
struct gpu_tool {
    void (*on_chunk_allocated)(const void *ptr, size_t size);
    void (*on_chunk_freed)(const void *ptr);
    void (*annotate)(void *self, const void *data, size_t size, const char *label);

    /* Permits access to a chunk's range outside any live block. If it returns true, call `revoke_access` after. */
    bool (*grant_access)(const void *ptr, size_t size);
    void (*revoke_access)(const void *ptr);
};

/* The `location` of a hint that targets the host. Any other `location` is a device number. */
constexpr int GPU_HOST_LOCATION = -1;

extern const char driver_name[]; /* The vendor's name in messages. */

/* No driver function below is called until gpu_bind_library() has succeeded. */

const char *driver_get_error_name(int result);   /* Returns NULL if `result` is unknown. */
const char *driver_get_error_string(int result); /* Returns NULL if `result` is unknown. */
enum gpu_error_kind driver_classify_error(int result);

/* Leaves `*type` unchanged unless the driver owns `ptr`. May be called before driver_initialize(). */
int driver_identify_pointer(const void *ptr, stow_memory_type *type, int *device);

int driver_initialize(int *device_count);
int driver_get_current_device(int *device);
int driver_get_capabilities(int device, struct gpu_capabilities *capabilities);
bool driver_is_device_active(int device); /* Returns whether this process has a context on `device`. */

/* A context is the handle that makes a device current. Stowage uses the same context as the program. */
int driver_retain_context(int device, void **context);
void driver_release_context(int device);
int driver_get_current_context(void **context); /* Stores NULL if the thread has no context. */
int driver_push_context(void *context);
void driver_pop_context(void *previous_context);

/* Exchanges the thread's stream capture mode with `*mode`. */
int driver_exchange_capture_mode(int *mode);
extern const int driver_relaxed_capture_mode;

/* The remaining functions act on the current context. */

int driver_get_context_id(uint64_t *id);      /* `*id` changes when the device is reset. */
const struct gpu_tool *driver_get_tool(void); /* Returns NULL if no tool is attached. */

int driver_allocate(stow_memory_type type, size_t size, void **ptr);
int driver_deallocate(stow_memory_type type, void *ptr);
int driver_get_memory_info(size_t *free_bytes, size_t *total_bytes);
int driver_pin_memory(void *ptr, size_t size); /* Pins the range for every device. */
int driver_unpin_memory(void *ptr);
int driver_synchronize_context(void);

int driver_create_stream(bool is_blocking, void **stream);
int driver_destroy_stream(void *stream);
int driver_synchronize_stream(void *stream);
int driver_get_capture_info(void *stream, bool *is_capturing, uint64_t *id);

/* These three only enqueue work in `stream`. driver_copy_async() accepts addresses of any memory type. */
int driver_copy_async(void *stream, void *dst, const void *src, size_t size);
int driver_fill_async(void *stream, void *dst, int byte, size_t size);
int driver_prefetch_async(void *stream, const void *ptr, size_t size, int location);
int driver_advise_memory(const void *ptr, size_t size, stow_advice advice, int location);

int driver_create_event(void **event);
int driver_record_event(void *event, void *stream);
int driver_query_event(void *event); /* Returns 0 once the work before `event` is complete. */
int driver_destroy_event(void *event);

/* The vendor's functions are resolved at run time, so that a module loads on a machine with no driver. */

struct gpu_library {
    const char *const *sonames; /* Tried in order. NULL-terminated. */
    const char *const *symbols; /* NULL-terminated. The first `required_count` must exist. */
    size_t required_count;
    _Atomic(void *) *addresses; /* Parallel to `symbols`. */
    _Atomic bool is_bound;
};

extern struct gpu_library driver_library;

/* The indirection lets the vendor's header expand `function` to its versioned symbol first. */
#define GPU_STRINGIFY(token) #token
#define GPU_SYMBOL_NAME(function) GPU_STRINGIFY(function),
#define GPU_SYMBOL_INDEX(function) INDEX_##function,
#define GPU_COUNT_SYMBOL(function) COUNTED_##function,
#define GPU_NO_FUNCTIONS(X)

/* Defines `driver_library`. `REQUIRED` and `OPTIONAL` are X macros that list functions; the other arguments are
 * sonames. */
/* clang-format off */
#define GPU_DEFINE_LIBRARY(REQUIRED, OPTIONAL, ...)                                                 \
    enum { REQUIRED(GPU_COUNT_SYMBOL) REQUIRED_COUNT };                                             \
    enum { REQUIRED(GPU_SYMBOL_INDEX) OPTIONAL(GPU_SYMBOL_INDEX) FUNCTION_COUNT };                  \
    static _Atomic(void *) addresses[FUNCTION_COUNT];                                               \
    struct gpu_library driver_library = {                                                           \
        .sonames = (const char *const[]){__VA_ARGS__, NULL},                                        \
        .symbols = (const char *const[]){REQUIRED(GPU_SYMBOL_NAME) OPTIONAL(GPU_SYMBOL_NAME) NULL}, \
        .required_count = REQUIRED_COUNT,                                                           \
        .addresses = addresses}
/* clang-format on */

#define GPU_ADDRESS(index) atomic_load_explicit(&addresses[index], memory_order_relaxed)

/* A pointer to `function`, with the type from the vendor's header. NULL if `function` is optional and missing. */
#define GPU_FUNCTION(function) ((typeof(function) *)GPU_ADDRESS(INDEX_##function))

/*
 * Resolves the symbols of `driver_library` without initializing the driver. If `may_load` is false, succeeds only
 * if the process has already loaded the library. On failure, writes a message to `cause`.
 */
bool gpu_bind_library(bool may_load, char *cause, size_t capacity);

/* Devices */

/* The `self` argument of every space operation. */
struct gpu_space {
    const struct gpu_device *device;
    stow_memory_type type;
};

struct gpu_device {
    int number;
    struct gpu_capabilities capabilities;
    void *context;
    uint64_t context_id;
    void *header_stream;         /* A private non-blocking stream for writing block headers. */
    const struct gpu_tool *tool; /* NULL if no tool is attached. */
    struct gpu_space spaces[3];  /* Indexed by `type - STOW_MEMORY_PINNED`. */
};

/* The thread's context and capture mode, saved while Stowage calls the driver. */
struct gpu_scope {
    void *previous_context;
    int previous_capture_mode;
    bool has_pushed_context, has_relaxed_capture;
};

/* Both initialize the driver on first use. On failure, they write a message to `cause`. */
stow_status gpu_get_current_device(int *number, char *cause, size_t capacity);
stow_status gpu_open_device(int number, const struct gpu_device **device, char *cause, size_t capacity);

/* Makes `device` current, in relaxed capture mode. Call gpu_leave_scope() afterwards, even on failure. */
int gpu_enter_scope(const struct gpu_device *device, struct gpu_scope *scope);

/*
 * Selects relaxed capture mode until `scope` ends. In the default mode, allocating, freeing or synchronizing a stream
 * while any thread captures a graph fails and invalidates the capture.
 */
void gpu_relax_capture_mode(struct gpu_scope *scope);

/* Restores the state in `scope` and converts `result` to a status. A failure is saved for gpu_explain_failure(). */
stow_status gpu_leave_scope(const struct gpu_device *device, const struct gpu_scope *scope, int result);

/* Evaluates the driver call `call` with `device` current, and yields its status. */
#define GPU_CALL(device, call)                                        \
    __extension__({                                                   \
        struct gpu_scope scope_;                                      \
        const int result_ = gpu_enter_scope(device, &scope_);         \
        gpu_leave_scope(device, &scope_, result_ ? result_ : (call)); \
    })

/* The `explain` operation: describes this thread's last driver failure. */
stow_status gpu_explain_failure(void *self, char *cause, size_t capacity);

/* Returns a nonzero id for the capture that `stream` is in, or 0 if `stream` is not being captured. */
uint64_t gpu_get_capture_id(const struct gpu_device *device, void *stream);

stow_status gpu_synchronize_device(const struct gpu_device *device);

/* Synchronizes `first` and then every other active device, for memory that any device can access. */
stow_status gpu_synchronize_all_devices(const struct gpu_device *first);

#endif
