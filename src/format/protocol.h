/*
 * The private protocol between `stowage run` and the library. They are installed together, so it can change in any
 * release.
 *
 * The command passes options in the environment, and creates a run directory in which the processes create these files.
 * A marker is a symbolic link, so creating one needs no descriptor and no data block, and is async-signal-safe.
 *
 *     PID.jsonl              The raw recording, with unresolved sites.
 *     PID.program            A link to the executable, if the process is to be recorded.
 *     PID.exiting            Marker: the process has started to exit.
 *     PID.flushed            Marker: the process is skipping its exit handlers, but its recording is up to date.
 *     PID.untracked          A link to "FUNCTION:MODULE", an untrackable allocator that the process uses.
 *     PID.stepped            Marker: the process has called the --step-on function.
 *     NAME.excluded          Marker: the program NAME ran and was not recorded.
 *     NAME.own-malloc        A link to the program NAME, which ran untracked because it replaces malloc.
 *     user-program-started   Marker: a program that is not a system program has started.
 *     step-hooked            Marker: a module imports the --step-on function.
 *     messages               Fault reports, each null-terminated.
 */
#ifndef STOWAGE_FORMAT_PROTOCOL_H
#define STOWAGE_FORMAT_PROTOCOL_H

/* Installed next to libstowage. A program can also link it directly, in which case there is no run directory. */
#define PRELOAD_LIBRARY "libstowage_all.so.1"

#define ENV_RUN_DIRECTORY "STOW_RUN_DIRECTORY"
#define ENV_RUN_ROOT_PID "STOW_RUN_ROOT_PID"           /* The pid of the process that the command started. */
#define ENV_RUN_ALL_PROCESSES "STOW_RUN_ALL_PROCESSES" /* If set, system programs are recorded too. */
#define ENV_RUN_WRAPPERS "STOW_RUN_WRAPPERS"           /* The --wrapper patterns, each ending in a newline. */
#define ENV_RUN_STACKS "STOW_RUN_STACKS"               /* "all" or "none". Unset selects sampling. */
#define ENV_RUN_ORPHAN_GATE "STOW_RUN_ORPHAN_GATE"     /* If set, the orphan scan at exit has no timeout. */
#define ENV_RUN_STEP_ON "STOW_RUN_STEP_ON"
#define ENV_RUN_SETTINGS "STOW_RUN_SETTINGS" /* "NAME=value" lines that the command has validated. */

#define FILE_RECORDING ".jsonl"
#define FILE_PROGRAM ".program"
#define FILE_EXITING ".exiting"
#define FILE_FLUSHED ".flushed"
#define FILE_UNTRACKED_ALLOCATOR ".untracked"
#define FILE_STEPPED ".stepped"
#define FILE_EXCLUDED ".excluded"
#define FILE_UNTRACKED_PROGRAM ".own-malloc"
#define FILE_USER_PROGRAM_STARTED "user-program-started"
#define FILE_MESSAGES "messages"
#define FILE_STEP_HOOKED "step-hooked"

/*
 * Prefixes the table key of a space that the interceptor creates, so that it cannot collide with the program's spaces.
 */
#define INTERCEPTED_SPACE_PREFIX "observed "

#endif
