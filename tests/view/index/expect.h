/* Assertions and report capture for the offloading tests, which clang builds without Check. */
#ifndef STOWAGE_TESTS_EXPECT_H
#define STOWAGE_TESTS_EXPECT_H

#include <stdio.h>
#include <stdlib.h>
#include <stowage/error.h>

static int report_count;
static char last_report[4096];

static void record_report(stow_status status, const char *message, void *)
{
#pragma omp critical
    {
        report_count += status == STOW_ERR_BOUNDS;
        (void)snprintf(last_report, sizeof last_report, "%s", message);
    }
}

static void expect_true(int condition, const char *description)
{
    if (!condition) {
        (void)fprintf(stderr, "failed: %s\n%d reports, the last: %s\n", description, report_count, last_report);
        exit(EXIT_FAILURE);
    }
}

#endif
