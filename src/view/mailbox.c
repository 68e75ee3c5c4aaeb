/*
 * Mailboxes, and the thread that polls them. A faulting kernel waits for the host's report before it traps, so the
 * report is printed before the program can observe the error, and no signal handler is needed.
 */
#include "view/view.h"

#include <linux/futex.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "accounting/accounting.h"
#include "base/base.h"

static constexpr long MAILBOX_POLL_INTERVAL_NS = 50000000;
static constexpr int MAX_POLLS_AT_EXIT = 40;
static constexpr uint32_t MAILBOX_MAGIC = 0x9c41e6a7U;

enum report_state {
    REPORT_NOT_STARTED,
    REPORT_IN_PROGRESS,
    REPORT_FINISHED
};

struct mailbox_entry {
    struct mailbox_entry *next;
    const stow_space *space;    /* Always a root space. */
    stow_view_mailbox *mailbox; /* NULL if `space` does not support mailboxes. */
    _Atomic enum report_state report_state;
};

/* An insert-only list. Racing threads may add two entries for one space; both are then polled. */
static _Atomic(struct mailbox_entry *) mailbox_entries;
static _Atomic bool is_poller_running;

/*
 * Tests `*word == value` without faulting: a device reset or runtime shutdown can unmap pinned memory at any time. The
 * futex call requeues no waiter, and fails if `*word` differs or is unmapped.
 */
static bool is_word_equal(const uint32_t *word, uint32_t value)
{
    return syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, NULL, word, value) == 0;
}

static bool is_mailbox_full(const stow_view_mailbox *mailbox)
{
    return is_word_equal(&mailbox->state, STOW_MAILBOX_FULL) && is_word_equal(&mailbox->seal, MAILBOX_MAGIC);
}

static void report_mailbox_fault(const stow_view_mailbox *mailbox)
{
    (void)__atomic_load_n(&mailbox->state, __ATOMIC_ACQUIRE);
    stow_view_mailbox copy = *mailbox;
    copy.file[sizeof copy.file - 1] = copy.literal[sizeof copy.literal - 1] = '\0';
    copy.fault.file = copy.file;
    if (copy.fault.view.source.literal)
        copy.fault.view.source.literal = copy.literal;
    stow_view_report(&copy.fault);
}

static void poll_mailbox(struct mailbox_entry *entry)
{
    enum report_state expected = REPORT_NOT_STARTED;
    if (!entry->mailbox || !is_mailbox_full(entry->mailbox) ||
        !compare_exchange_acq_rel(&entry->report_state, &expected, REPORT_IN_PROGRESS))
        return;
    report_mailbox_fault(entry->mailbox);
    /* The error handler may have reset the device and unmapped the mailbox. */
    if (is_mailbox_full(entry->mailbox))
        __atomic_store_n(&entry->mailbox->state, STOW_MAILBOX_REPORTED, __ATOMIC_RELEASE);
    store_release(&entry->report_state, REPORT_FINISHED);
}

static void sleep_poll_interval(void)
{
    nanosleep(&(struct timespec){.tv_nsec = MAILBOX_POLL_INTERVAL_NS}, NULL);
}

static void *run_mailbox_poller(void *)
{
    pthread_setname_np(pthread_self(), "stowage-mailbox");
    for (;; sleep_poll_interval())
        for (struct mailbox_entry *entry = load_acquire(&mailbox_entries); entry; entry = entry->next)
            poll_mailbox(entry);
    return NULL;
}

/*
 * Reports faults of kernels that the program did not wait for. The wait for a report in progress has a timeout, because
 * its error handler may be the caller of exit().
 */
static void poll_mailboxes_at_exit(void)
{
    for (struct mailbox_entry *entry = load_acquire(&mailbox_entries); entry; entry = entry->next) {
        poll_mailbox(entry);
        for (int poll_count = 0;
             poll_count < MAX_POLLS_AT_EXIT && load_acquire(&entry->report_state) == REPORT_IN_PROGRESS; poll_count++)
            sleep_poll_interval();
    }
}

void reset_mailboxes_after_fork(void)
{
    store_relaxed(&mailbox_entries, NULL);
    store_relaxed(&is_poller_running, false);
}

static void start_mailbox_poller(void)
{
    bool expected = false;
    if (compare_exchange_acq_rel(&is_poller_running, &expected, true) &&
        start_background_thread(run_mailbox_poller) != 0)
        store_release(&is_poller_running, false);
}

/* Uses untracked memory, so that the mailbox appears in no usage counter or leak report. */
static stow_view_mailbox *create_mailbox(const stow_space *space, struct failure *failure)
{
    struct device device;
    device_parse_name(make_slice(space->name), &device);
    device.type = STOW_MEMORY_PINNED;
    const stow_space *pinned = get_device_space(device, failure);
    stow_view_mailbox *mailbox = pinned ? backend_allocate(&pinned->pool->backend, sizeof *mailbox, failure) : NULL;
    if (mailbox)
        *mailbox = (stow_view_mailbox){.state = STOW_MAILBOX_EMPTY, .seal = MAILBOX_MAGIC};
    return mailbox;
}

static COLD stow_view_mailbox *register_mailbox(const stow_space *space)
{
    struct mailbox_entry *entry = allocate_metadata(sizeof *entry);
    if (!entry)
        return NULL;
    struct failure failure;
    entry->space = space;
    entry->mailbox = create_mailbox(space, &failure);
    if (!entry->mailbox && failure.status != STOW_ERR_UNAVAILABLE) {
        free_metadata(entry, sizeof *entry);
        return NULL;
    }
    entry->next = load_relaxed(&mailbox_entries);
    while (!compare_exchange_acq_rel(&mailbox_entries, &entry->next, entry)) {
    }
    if (entry->mailbox) {
        /* Registered after the runtime's initialization, so it runs before the runtime's exit handler. */
        (void)atexit(poll_mailboxes_at_exit);
        start_mailbox_poller();
    }
    return entry->mailbox;
}

stow_view_mailbox *get_space_mailbox(const stow_space *space)
{
    if (!space->pool->backend.runtime)
        return NULL;
    for (const struct mailbox_entry *entry = load_acquire(&mailbox_entries); entry; entry = entry->next)
        if (entry->space == space->root)
            return entry->mailbox;
    return register_mailbox(space->root);
}

stow_view_mailbox *get_address_mailbox(const void *ptr)
{
    struct device device;
    struct failure failure;
    const stow_space *space = ptr && device_identify(ptr, &device) ? get_device_space(device, &failure) : NULL;
    return space ? get_space_mailbox(space) : NULL;
}
