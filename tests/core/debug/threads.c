/* Uses all debug settings together from several threads. */
#include "support.h"
#include "team.h"

static stow_space *spaces[2];
static _Atomic(void *) slots[16];

static void run_random_operations(int thread)
{
    uint64_t state = (uint64_t)thread + 1;
    for (int i = 0; i < 1500; i++) {
        uint64_t choice = generate_random(&state);
        size_t size = (choice >> 8) % 3000;
        char *block = stow_alloc(spaces[choice % 2], choice % 7 ? "plain" : "fenced", size);
        REQUIRE(stow_memset(block, 1, size) == STOW_OK);
        if (choice % 5 == 0)
            REQUIRE((block = stow_realloc(block, size + 100)) != NULL);
        stow_retain(block);
        REQUIRE(stow_release(atomic_exchange(&slots[(choice >> 32) % COUNT(slots)], block)) == STOW_OK);
        REQUIRE(stow_release(block) == STOW_OK);
        if (i % 100 == 0)
            stow_step();
        if (i % 400 == 0)
            REQUIRE(stow_space_trim(spaces[choice % 2]) == STOW_OK);
    }
}

SCENARIO(share_blocks)
{
    spaces[0] = stow_host();
    spaces[1] = get_test_space("test-async-device");
    run_threads(4, run_random_operations);
    for (size_t i = 0; i < COUNT(slots); i++)
        assert_ok(stow_release(slots[i]));
    for (size_t i = 0; i < COUNT(spaces); i++) {
        assert_ok(stow_space_trim(spaces[i]));
        ck_assert_uint_eq(get_usage(spaces[i]).reserved_bytes, 0);
    }
}

TEST(debug_settings_report_nothing_for_correct_threads)
{
    assert_clean(RUN(share_blocks, "", "STOWAGE_DEBUG=1", "STOWAGE_QUARANTINE=1M", "STOWAGE_CHECK_EVERY=1",
                     "STOWAGE_PROTECT=fenced"));
}
