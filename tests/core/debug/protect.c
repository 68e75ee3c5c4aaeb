/* Guard pages, enabled by STOWAGE_PROTECT. */
#include "support.h"

#include <setjmp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define PROTECT "STOWAGE_PROTECT=u[0], press*"
#define SEGFAULTED (128 + SIGSEGV)

SCENARIO(read_until_fault)
{
    volatile char *block = stow_alloc_at(stow_host(), "pressure", strtoul(argument, NULL, 10), "make.c", 10);
    for (size_t i = 0;; i++)
        (void)block[i];
}

static const struct {
    const char *size, *fault_offset;
} sizes[] = {{"0", "0"}, {"1", "64"}, {"60", "64"}, {"832", "832"}, {"4096", "4096"}, {"8000000", "8000000"}};

TEST_EACH(overflow_faults_at_next_alignment_boundary, sizes)
{
    struct process_result result = RUN(read_until_fault, sizes[row].size, PROTECT);
    char expected[256];
    snprintf(expected, sizeof expected,
             "stowage: access to byte %s past the end of \"pressure\" (host, *%s byte*)\n"
             "  allocated at make.c:10, step 0, id 1\n",
             sizes[row].fault_offset, sizes[row].size);
    assert_exit(result, SEGFAULTED);
    assert_matches(result.err, expected);
}

SCENARIO(write_into_padding)
{
    capture_reports();
    for (size_t size = 57; size < 64; size++) {
        char *block = stow_alloc(stow_host(), "u[0]", size);
        block[size] = 0;
        assert_status(stow_release(block), STOW_ERR_CORRUPT);
        take_report(STOW_ERR_CORRUPT);
    }
}

TEST(release_detects_write_into_padding)
{
    assert_clean(RUN(write_into_padding, "", PROTECT));
}

SCENARIO(use_blocks_correctly)
{
    for (size_t alignment = 1; alignment <= 2 * MIB; alignment *= 8) {
        for (size_t size = 0; size < 9000; size += 1024 + size % 3) {
            char *block = stow_aligned_alloc(get_test_space("test-child"), "pressure", alignment, size);
            REQUIRE(stow_is_aligned(block, alignment) && stow_header_of(block)->size == size);
            fill_pattern(block, size, 1);
            REQUIRE(stow_relabel(block, "pressure 2") == STOW_OK);
            block = stow_realloc(block, 2 * size);
            assert_filled(block, size, 1);
            REQUIRE(stow_check_all() == STOW_OK && stow_release(block) == STOW_OK);
        }
    }
    char *zeroed = stow_calloc(stow_host(), "pressure", 64, 1);
    assert_all_bytes(zeroed, 64, 0);
    stow_free(zeroed);
    assert_ok(stow_space_trim(stow_host()));
    ck_assert_uint_eq(get_usage(stow_host()).reserved_bytes, 0);
}

TEST(protected_blocks_support_all_operations)
{
    assert_clean(RUN(use_blocks_correctly, "", PROTECT));
    assert_clean(RUN(use_blocks_correctly, "", PROTECT, "STOWAGE_DEBUG=1", "STOWAGE_POOL=off"));
}

SCENARIO(read_after_release)
{
    volatile char *block = stow_alloc(stow_host(), "pressure", 100);
    stow_release_at((char *)block, "drop.c", 20);
    (void)block[8];
}

TEST(read_after_release_faults)
{
    struct process_result result = RUN(read_after_release, "", PROTECT);
    assert_exit(result, SEGFAULTED);
    assert_matches(result.err, "stowage: access to byte 8 after release of \"pressure\"*"
                               "released at drop.c:20, step 0\n");
}

static sigjmp_buf recovery;
static char *program_page;

static void handle_program_fault(int, siginfo_t *info, void *)
{
    if (info->si_addr == program_page)
        siglongjmp(recovery, 1);
    REQUIRE(write(STDOUT_FILENO, "backtrace", 9) == 9);
}

SCENARIO(fault_with_handler)
{
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = handle_program_fault, .sa_flags = SA_SIGINFO}, NULL);
    program_page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    volatile char *block = stow_alloc(stow_host(), "pressure", 64);
    if (sigsetjmp(recovery, 1) == 0)
        *(volatile char *)program_page = 1;
    block[64] = 1;
}

TEST(program_handler_receives_every_fault)
{
    struct process_result result = RUN(fault_with_handler, "", PROTECT);
    assert_exit(result, SEGFAULTED);
    ck_assert_str_eq(result.out, "backtrace");
    ck_assert_uint_eq(count_occurrences(result.err, "stowage: access to byte 64"), 1);
}

SCENARIO(fault_outside_blocks)
{
    stow_alloc(stow_host(), "pressure", 64);
    if (*argument)
        raise(SIGSEGV);
    else
        *(volatile char *)mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = 1;
}

static const char *const causes[] = {"", "sent"};

TEST_EACH(unrelated_fault_terminates_without_report, causes)
{
    struct process_result result = RUN(fault_outside_blocks, causes[row], PROTECT);
    assert_exit(result, SEGFAULTED);
    ck_assert_str_eq(result.err, "");
}

SCENARIO(exceed_guard_page_limit)
{
    static void *blocks[17000];
    for (size_t i = 0; i < COUNT(blocks); i++)
        REQUIRE((blocks[i] = stow_alloc(stow_host(), "pressure", 64)) != NULL);
    for (size_t i = 0; i < COUNT(blocks); i++)
        REQUIRE(stow_release(blocks[i]) == STOW_OK);
    volatile char *block = stow_alloc(stow_host(), "pressure again", 64);
    block[64] = 1;
}

TEST(protect_warns_at_limit_and_resumes_after_release)
{
    struct process_result result = RUN(exceed_guard_page_limit, "", PROTECT);
    ck_assert_uint_eq(count_occurrences(result.err, "STOWAGE_PROTECT leaves \"pressure\""), 1);
    assert_contains(result.err, "past the end of \"pressure again\"");
}
