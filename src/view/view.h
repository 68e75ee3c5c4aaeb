/*
 * The library side of views: binding a view to its block, and reporting faults.
 *
 * Glossary:
 *   fault    An invalid index, derivation or carve, detected by the inline code in <stowage/view.h>.
 *   sink     Zeroed thread-local storage that receives an invalid access when the run continues.
 *   mailbox  Pinned memory through which a GPU kernel sends its first fault to the host.
 */
#ifndef STOWAGE_VIEW_PRIVATE_H
#define STOWAGE_VIEW_PRIVATE_H

#include <stowage/space.h>
#include <stowage/view_abi.h>

/* Returns the mailbox of `space`, creating it on first use. NULL if its runtime has no pinned memory. Hold no lock. */
stow_view_mailbox *get_space_mailbox(const stow_space *space);

/* Like get_space_mailbox(), for the untracked memory at `ptr`. NULL unless a loaded runtime recognizes `ptr`. */
stow_view_mailbox *get_address_mailbox(const void *ptr);

/* A forked child has neither the polling thread nor its parent's pinned memory. */
void reset_mailboxes_after_fork(void);

#endif
