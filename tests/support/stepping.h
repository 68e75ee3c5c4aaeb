/*
 * Simulates preemption at chosen instructions with the x86 trap flag, while a second thread runs `work`. It
 * requires x86-64 and a build without sanitizers.
 *
 * `work` may need a lock that the interrupted thread holds, so the interrupted thread waits with a short timeout.
 */
#ifndef STOWAGE_TESTS_STEPPING_H
#define STOWAGE_TESTS_STEPPING_H

#include <stdbool.h>

/* Runs `work` on the second thread, and waits for it to return. */
void run_on_other_thread(void (*work)(void));

/*
 * Starts single-stepping. After each instruction, if the second thread is idle, a signal handler calls
 * `should_interrupt` to decide whether that thread runs `work`. `instruction` counts from 0.
 */
void begin_single_stepping(bool (*should_interrupt)(unsigned instruction), void (*work)(void));

/* Stops single-stepping, waits for the second thread, and returns the number of times that `work` was started. */
unsigned end_single_stepping(void);

/* Runs `work` after instruction number `instruction` of `call`. If `call` is shorter, runs `work` afterwards and
 * returns false. */
bool interrupt_once(void (*call)(void), unsigned instruction, void (*work)(void));

#endif
