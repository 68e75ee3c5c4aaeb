/* Scratch memory in several multithreaded teams, on the highest-numbered OpenMP device. */
#include "../index/expect.h"
#include "exchange.h"

#include <stowage/stowage.h>
#include <string.h>

enum {
    TEAM_COUNT = 3,
    THREAD_COUNT = 7
};

int main(void)
{
    const int device = omp_get_num_devices() - 1;
    stow_space *space = stow_space_get(stow_labelf("omp:%d", device));
    int64_t numbers[TEAM_COUNT][THREAD_COUNT];
    int64_t *block = stow_calloc(space, "results", 1, sizeof numbers);
    const stow_view results = STOW_VIEW(int64_t, block, TEAM_COUNT, THREAD_COUNT);
    stow_scratch plan = stow_scratch_plan(space);

    stow_set_error_handler(record_report, NULL);
    carve_slots(&plan, THREAD_COUNT);
    const size_t size = stow_scratch_used(plan);

#pragma omp target teams device(device) num_teams(TEAM_COUNT) thread_limit(THREAD_COUNT)
    {
        _Alignas(16) char memory[size];
        const int team = omp_get_team_num();

#pragma omp parallel num_threads(THREAD_COUNT)
        exchange(stow_scratch_in(plan, memory, size), results, team);
    }
    expect_true(report_count == 0 && stow_copy(numbers, block, sizeof numbers) == STOW_OK,
                "the planned size is sufficient");
    for (int team = 0; team < TEAM_COUNT; team++) {
        for (int thread = 0; thread < THREAD_COUNT; thread++) {
            expect_true(numbers[team][thread] == expected_number(team, thread, THREAD_COUNT),
                        "each team's threads share its memory and synchronize");
        }
    }

#pragma omp target teams device(device) num_teams(TEAM_COUNT)
    {
        int64_t memory[THREAD_COUNT];
        stow_scratch scratch = stow_scratch_in(plan, memory, sizeof memory);

        carve_slots(&scratch, THREAD_COUNT);
    }
    expect_true(report_count == TEAM_COUNT && strstr(last_report, "scratch memory for \"slots\"") &&
                    strstr(last_report, "56 bytes from byte 8 of 56"),
                "exceeding the capacity reports the label");

    stow_release(block);
    return 0;
}
