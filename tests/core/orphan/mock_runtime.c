#include "mock_runtime.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

constexpr size_t PAGE_SIZE = 4096;

static void *volatile *volatile context, *volatile *volatile command_buffer;
static void *volatile global_word;

/* Complemented, so that the stack is not reachable from the runtime's globals. */
static _Atomic size_t stack_word_address;

static void *run_runtime_thread(void *unused)
{
    void *volatile word = NULL;
    for (stack_word_address = ~(size_t)&word; stack_word_address;)
        pause();
    return unused;
}

void *volatile *allocate_runtime_word(enum runtime_storage storage)
{
    pthread_t thread;
    switch (storage) {
    case STORAGE_GLOBAL:
        return &global_word;
    case STORAGE_HEAP:
        context = calloc(1, 64);
        context[3] = calloc(1, 64);
        return (void *volatile *)context[3] + 3;
    case STORAGE_MAPPING:
        /* The inaccessible pages keep the kernel from merging the mapping with another. */
        command_buffer =
            (void *)((char *)mmap(NULL, 3 * PAGE_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE_SIZE);
        mprotect((void *)command_buffer, PAGE_SIZE, PROT_READ | PROT_WRITE);
        return command_buffer + 3;
    default:
        for (pthread_create(&thread, NULL, run_runtime_thread, NULL); !stack_word_address;)
            usleep(1000);
        return (void *volatile *)~stack_word_address;
    }
}

void get_runtime_handle(void *volatile *handle)
{
    *handle = (void *)context;
}
