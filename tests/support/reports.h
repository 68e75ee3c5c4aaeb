/* Captures what Stowage reports or prints in the test's process. */
#ifndef STOWAGE_TESTS_REPORTS_H
#define STOWAGE_TESTS_REPORTS_H

#include <stowage/stowage.h>

STOW_BEGIN_DECLS

/* Installs an error handler that stores reports, so that a misuse returns its status instead of aborting. */
void capture_reports(void);

/* The number of reports captured since the last take_report(). */
size_t get_report_count(void);

/* Asserts that exactly one report was captured, with `status`. Returns its message, valid until the next report. */
#define take_report(status) take_report_at(status, __FILE__, __LINE__)
const char *take_report_at(stow_status status, const char *file, int line);

/* Returns the output of stow_print_records() or stow_leaks_since(), valid until the next call of either helper. */
const char *capture_record_listing(const stow_space *space, int detail);
const char *capture_leak_report(stow_mark mark);

STOW_END_DECLS

#endif
