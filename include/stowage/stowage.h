/**
 * Stowage: labelled, reference-counted allocations on the host and on accelerators.
 *
 * No initialization call is needed. Every call is thread-safe, and any thread may release a block. No call is
 * async-signal-safe. Host calls and their reports fit in a 16 KiB stack; loading a GPU runtime needs more.
 * Bounds-checked arrays are in <stowage/view.h>.
 */
#ifndef STOWAGE_STOWAGE_H
#define STOWAGE_STOWAGE_H

#include <stowage/align.h>
#include <stowage/alloc.h>
#include <stowage/convert.h>
#include <stowage/copy.h>
#include <stowage/error.h>
#include <stowage/header.h>
#include <stowage/intern.h>
#include <stowage/job.h>
#include <stowage/leaks.h>
#include <stowage/lookup.h>
#include <stowage/managed.h>
#include <stowage/queue.h>
#include <stowage/run.h>
#include <stowage/settings.h>
#include <stowage/space.h>
#include <stowage/space_ops.h>

#endif
