#include "support.h"

#include <pthread.h>
#include <stdio.h>

/* Guards `report_count`, `last_status` and `last_report`. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t report_count;
static stow_status last_status;
static char *last_report;

static char *output;
static size_t output_size;

static void store_report(stow_status status, const char *message, void *context)
{
    (void)context;
    pthread_mutex_lock(&lock);
    report_count++;
    last_status = status;
    free(last_report);
    last_report = strdup(message);
    pthread_mutex_unlock(&lock);
}

void capture_reports(void)
{
    report_count = 0;
    stow_set_error_handler(store_report, NULL);
}

size_t get_report_count(void)
{
    pthread_mutex_lock(&lock);
    size_t count = report_count;
    pthread_mutex_unlock(&lock);
    return count;
}

const char *take_report_at(stow_status status, const char *file, int line)
{
    if (report_count != 1)
        _ck_assert_failed(file, line, "reports", "%zu reports were captured; expected 1", report_count);
    assert_status_at(last_status, status, "the report's status", file, line);
    report_count = 0;
    return last_report;
}

static FILE *open_output_stream(void)
{
    free(output);
    FILE *out = open_memstream(&output, &output_size);
    REQUIRE(out != NULL);
    return out;
}

const char *capture_record_listing(const stow_space *space, int detail)
{
    FILE *out = open_output_stream();
    stow_print_records(out, space, detail);
    fclose(out);
    return output;
}

const char *capture_leak_report(stow_mark mark)
{
    FILE *out = open_output_stream();
    stow_leaks_since(mark, out);
    fclose(out);
    return output;
}
