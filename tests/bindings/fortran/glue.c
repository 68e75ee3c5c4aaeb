/* C helper functions for the Fortran tests. */
#include "support.h"

/* Host access to this space's memory causes a segmentation fault. */
stow_space *create_mock_device(void)
{
    return get_mock_space(create_mock("gpu", (struct mock_options){.type = STOW_MEMORY_DEVICE}));
}

int has_site_region_and_step(const void *data, const char *site, const char *region, int step)
{
    stow_record record;
    return stow_lookup(data, &record) && strcmp(record.site, site) == 0 && strcmp(record.region, region) == 0 &&
           record.step == (uint64_t)step;
}

static void ignore_report([[maybe_unused]] stow_status status, [[maybe_unused]] const char *message,
                          [[maybe_unused]] void *context)
{
}

void ignore_reports(void)
{
    stow_set_error_handler(ignore_report, NULL);
}
