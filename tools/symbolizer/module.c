/* The module that the library loads: the symbolizer behind a mutex. */
#include "spaces/module.h"

#include <unistd.h>

#include "symbolizer/symbolizer.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t last_locking_pid;

/* Fails in a child that was forked while another thread held `mutex`. */
static bool lock_symbolizer(void)
{
    pid_t last_pid = load_relaxed(&last_locking_pid);
    if (last_pid == 0 || last_pid == getpid()) {
        store_relaxed(&last_locking_pid, getpid());
        return pthread_mutex_lock(&mutex) == 0;
    }
    bool is_locked = pthread_mutex_trylock(&mutex) == 0;
    if (is_locked)
        store_relaxed(&last_locking_pid, getpid());
    return is_locked;
}

static const void *unlock_and_return(const void *result)
{
    pthread_mutex_unlock(&mutex);
    return result;
}

static const struct source_frames *find_source_frames_locked(const char *file_id, uint64_t offset)
{
    return lock_symbolizer() ? unlock_and_return(find_source_frames(file_id, offset)) : NULL;
}

static const char *find_variable_locked(const char *file_id, uint64_t offset)
{
    return lock_symbolizer() ? unlock_and_return(find_variable(file_id, offset)) : NULL;
}

STOW_API const struct symbolizer stowage_private_symbolizer = {MODULE_VERSION, find_source_frames_locked,
                                                               find_variable_locked};
