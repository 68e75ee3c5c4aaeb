// A program with SYCL queues of its program_queue. Host tasks replace kernels, which need a SYCL compiler.
#include <atomic>
#include <chrono>
#include <future>
#include <sycl/platform.hpp>
#include <sycl/properties/queue_properties.hpp>
#include <sycl/queue.hpp>
#include <sycl/usm.hpp>
#include <sycl/usm/usm_pointer_info.hpp>
#include <sycl/version.hpp>
#include <thread>
#include <unistd.h>

#include "support.h"

// This header requires SYCL's declarations.
#include <stowage/sycl.h>

namespace
{

constexpr size_t SIZE = 3000;

const struct {
    stow_memory_type type;
    sycl::usm::alloc usm;
    const char *name;
} kinds[] = {{STOW_MEMORY_DEVICE, sycl::usm::alloc::device, "sycl"},
             {STOW_MEMORY_MANAGED, sycl::usm::alloc::shared, "sycl-managed"},
             {STOW_MEMORY_PINNED, sycl::usm::alloc::host, "sycl-pinned"}};

// Returns an out-of-order queue in a new context.
sycl::queue create_isolated_queue()
{
    const sycl::device device;
    return {sycl::context(device), device};
}

template <class Task> sycl::event submit_host_task(sycl::queue &queue, Task task)
{
    return queue.submit([&](sycl::handler &handler) { handler.host_task(task); });
}

// The delay makes any operation that does not wait for the fill run before it.
void fill_after_delay(sycl::queue &queue, void *ptr, int byte, size_t size)
{
    const auto pause = [] { std::this_thread::sleep_for(std::chrono::milliseconds(30)); };
    queue.memset(ptr, byte, size, submit_host_task(queue, pause));
}

sycl::queue &get_native_queue(const stow_queue *queue)
{
    return *static_cast<sycl::queue *>(stow_queue_native(queue));
}

} // namespace

TEST_EACH(named_space_uses_default_context, kinds)
{
    sycl::queue queue;
    void *block = stow_aligned_alloc(get_test_space(kinds[row].name), "grid", 2 * MIB, SIZE);
    ck_assert(sycl::get_pointer_type(block, queue.get_context()) == kinds[row].usm);
    queue.memset(block, 5, SIZE).wait();
    assert_all_bytes(block, SIZE, 5);
    stow_release(block);
}

TEST_EACH(queue_space_uses_queue_context_and_follows_its_work, kinds)
{
    sycl::queue queue = create_isolated_queue();
    stow_space *space = stow_sycl_space(queue, kinds[row].type);
    ck_assert_str_eq(stow_space_name(space), stow_labelf("%s:1000", kinds[row].name));
    void *block = stow_alloc(space, "grid", SIZE);
    ck_assert(sycl::get_pointer_type(block, queue.get_context()) == kinds[row].usm);

    fill_after_delay(queue, block, 1, SIZE);
    assert_all_bytes(block, SIZE, 1);
    fill_after_delay(queue, block, 2, SIZE);
    assert_ok(stow_memset(block, 3, SIZE));
    queue.wait();
    assert_all_bytes(block, SIZE, 3);

    fill_after_delay(queue, block, 4, SIZE);
    block = stow_realloc_in(stow_sycl_space(queue, kinds[(row + 1) % 3].type), nullptr, block, SIZE);
    fill_after_delay(queue, static_cast<char *>(block) + 1, 4, SIZE - 1);
    block = stow_realloc_in(get_test_space("sycl"), nullptr, block, SIZE);
    assert_all_bytes(block, SIZE, 4);
    stow_release(block);
}

TEST(manual_example_releases_all_memory)
{
    sycl::queue queue = create_isolated_queue();
    stow_space *device = stow_sycl_space(queue);
    double *u = STOW_NEW(device, "pressure", double, 1000);
    queue.memset(u, 0, 1000 * sizeof *u);
    stow_release(u); // Safe at once, since Stowage knows this queue.
    assert_ok(stow_space_trim(device));
    ck_assert_uint_eq(get_usage(device).reserved_bytes, 0);
}

TEST(queue_maps_to_one_space_per_type)
{
    const sycl::queue first = create_isolated_queue(), second = create_isolated_queue();
    stow_space *space = stow_sycl_space(first);
    ck_assert_str_eq(stow_space_name(stow_sycl_space(second)), "sycl:1001");
    ck_assert_ptr_eq(stow_sycl_space(sycl::queue(first)), space);
    ck_assert_ptr_eq(stow_space_get("sycl:1000"), space);
    assert_returns_null(stow_space_get("sycl:1002"), STOW_ERR_UNAVAILABLE);

    assert_returns_null(stow_sycl_space(first, STOW_MEMORY_HOST), STOW_ERR_INVALID);
    assert_returns_null(stow_space_of_queue("sycl", nullptr, STOW_SYCL_ABI), STOW_ERR_INVALID);
    assert_returns_null(stow_space_of_queue("sycl", &first, 1), STOW_ERR_UNAVAILABLE);
    assert_contains(stow_last_message(), "built for SYCL library 1,");
}

TEST(released_block_is_not_reused_while_queue_has_work)
{
    sycl::queue queue;
    stow_sycl_space(queue);
    stow_space *space = get_test_space("sycl");
    stow_queue *created = stow_queue_create(space);
    for (sycl::queue *registered_queue : {&queue, &get_native_queue(created)}) {
        std::atomic<bool> done = false;
        void *block = stow_alloc(space, "halo", SIZE);
        submit_host_task(*registered_queue, [&] {
            std::this_thread::sleep_for(std::chrono::milliseconds(50));
            done = true;
        });
        stow_release(block);
        stow_step();
        void *next = stow_alloc(space, "halo", SIZE);
        ck_assert_ptr_eq(next, block);
        ck_assert(done);
        stow_release(next);
        assert_ok(stow_space_trim(space));
    }
    assert_ok(stow_queue_destroy(created));
}

TEST(async_copies_retain_blocks_without_waiting)
{
    sycl::queue program_queue = create_isolated_queue();
    stow_space *space = stow_sycl_space(program_queue);
    stow_queue *queue = stow_queue_wrap(space, &program_queue);
    void *block = stow_alloc(space, "grid", SIZE);
    std::promise<void> gate;
    program_queue.memset(block, 7, SIZE,
                         submit_host_task(program_queue, [open = gate.get_future().share()] { open.wait(); }));

    char host_buffer[SIZE] = {};
    void *halo = stow_alloc(space, "halo", SIZE);
    assert_ok(stow_copy_async(queue, halo, block, SIZE));
    assert_ok(stow_copy_async(queue, host_buffer, halo, SIZE));
    ck_assert_uint_eq(get_record(halo).refs, 3);
    gate.set_value();
    program_queue.wait();
    assert_all_bytes(host_buffer, SIZE, 7);

    assert_ok(stow_copy_async(queue, host_buffer, block, SIZE));
    ck_assert_uint_eq(get_record(halo).refs, 1);
    assert_ok(stow_queue_destroy(queue));
    stow_release(halo);
    stow_release(block);
}

TEST(only_in_order_queue_reuses_block_immediately)
{
    sycl::queue unordered = create_isolated_queue();
    sycl::queue ordered(unordered.get_context(), unordered.get_device(), sycl::property::queue::in_order());
    stow_space *space = stow_sycl_space(unordered);
    for (sycl::queue *program_queue : {&ordered, &unordered}) {
        stow_queue *queue = stow_queue_wrap(space, program_queue);
        std::promise<void> gate;
        void *first = stow_alloc_async(queue, space, "flux", SIZE);
        program_queue->memset(first, 7, SIZE,
                              submit_host_task(*program_queue, [open = gate.get_future().share()] { open.wait(); }));
        assert_ok(stow_release_async(queue, first));
        void *second = stow_alloc_async(queue, space, "flux", SIZE);
        ck_assert_int_eq(second == first, program_queue == &ordered);
        program_queue->memset(second, 9, SIZE);
        gate.set_value();
        assert_ok(stow_queue_wait(queue));
        assert_ok(stow_check(second));
        assert_all_bytes(second, SIZE, 9);
        assert_ok(stow_release_async(queue, second));
        assert_ok(stow_queue_destroy(queue));
    }
}

TEST(queue_of_other_context_is_rejected)
{
    char host_buffer = 0;
    sycl::queue foreign = create_isolated_queue();
    void *block = stow_alloc(get_test_space("sycl"), "grid", 1);
    stow_queue *queue = stow_queue_wrap(get_test_space("sycl"), &foreign);
    assert_status(stow_copy_async(queue, block, &host_buffer, 1), STOW_ERR_INVALID);
    assert_contains(stow_last_message(), "context");
    assert_ok(stow_queue_destroy(queue));
    stow_release(block);
}

TEST(out_of_memory_does_not_report_earlier_error)
{
    stow_space *space = get_test_space("sycl");
    stow_queue *queue = stow_queue_create(space);
    submit_host_task(get_native_queue(queue), [] { throw std::runtime_error("the solver diverged"); });
    assert_status(stow_queue_destroy(queue), STOW_ERR_BACKEND);
    assert_returns_null(stow_space_allocate(space, size_t{1} << 46), STOW_ERR_NOMEM);
    assert_contains(stow_last_message(), "the space is full");
}

TEST(wait_returns_async_error_only_for_created_queue)
{
    stow_queue *created = stow_queue_create(get_test_space("sycl"));
    submit_host_task(get_native_queue(created), [] { throw std::runtime_error("the solver diverged"); });
    assert_status(stow_queue_wait(created), STOW_ERR_BACKEND);
    assert_contains(stow_last_message(), "the solver diverged");
    submit_host_task(get_native_queue(created), [] { throw 1; });
    assert_status(stow_queue_wait(created), STOW_ERR_BACKEND);
    assert_ok(stow_queue_destroy(created));

    size_t handled = 0;
    sycl::queue program_queue([&](const sycl::exception_list &errors) { handled += errors.size(); });
    stow_queue *wrapped = stow_queue_wrap(stow_sycl_space(program_queue), &program_queue);
    submit_host_task(program_queue, [] { throw 1; });
    assert_ok(stow_queue_destroy(wrapped));
    ck_assert_uint_eq(handled, 0);
    program_queue.throw_asynchronous();
    ck_assert_uint_eq(handled, 1);
}

TEST(foreign_memory_is_identified_in_any_open_context)
{
    sycl::queue ordinary, isolated = create_isolated_queue();
    get_test_space("sycl");
    stow_sycl_space(isolated);
    for (sycl::queue *queue : {&ordinary, &isolated}) {
        for (const auto &kind : kinds) {
            char *foreign = static_cast<char *>(sycl::malloc(MIB, *queue, kind.usm));
            ck_assert_int_eq(stow_memory_type_of(foreign + MIB - 1), kind.type);
            fill_pattern(foreign, MIB, 1);
            assert_filled(foreign, MIB, 1);
            sycl::free(foreign, *queue);
        }
    }
    const std::vector<char> host_buffer(MIB);
    ck_assert_int_eq(stow_memory_type_of(host_buffer.data()), STOW_MEMORY_UNREGISTERED);
}

TEST(generic_name_never_selects_cpu_device)
{
    const bool is_cpu = sycl::device().is_cpu();
    for (const char *kind : {"device", "managed", "pinned"}) {
        const stow_space *space = stow_space_get(kind);
        if (is_cpu)
            assert_not_contains(space ? stow_space_name(space) : "", "sycl");
        else
            ck_assert_ptr_nonnull(space);
    }
}

TEST(forked_child_cannot_use_space_but_can_release)
{
    const sycl::queue program_queue = create_isolated_queue();
    stow_space *space = stow_sycl_space(program_queue);
    stow_queue *queue = stow_queue_create(space);
    void *block = allocate_filled_block(space, "grid", SIZE, 1);
    const pid_t child = fork();
    if (child == 0) {
        const bool is_rejected = !stow_sycl_space(program_queue) && strstr(stow_last_message(), "forked") &&
                                 !stow_alloc(space, "grid", SIZE) &&
                                 stow_memset(block, 0, SIZE) == STOW_ERR_UNAVAILABLE;
        _exit(is_rejected && !stow_queue_destroy(queue) && !stow_release(block) ? 0 : 1);
    }
    ck_assert_int_eq(wait_for_child(child), 0);
    assert_filled(block, SIZE, 1);
    assert_ok(stow_queue_destroy(queue));
    stow_release(block);
}

namespace
{

stow_queue *exit_queue;
void *exit_block;

void clean_up_at_exit()
{
    printf("%s ", stow_status_name(stow_memset(exit_block, 0, SIZE)));
    printf("%s ", stow_status_name(stow_queue_destroy(exit_queue)));
    printf("%s", stow_status_name(stow_release(exit_block)));
}

} // namespace

SCENARIO(clean_up_after_runtime_shutdown)
{
    atexit(clean_up_at_exit);
    stow_space *space = stow_sycl_space(create_isolated_queue());
    exit_queue = stow_queue_create(space);
    exit_block = allocate_filled_block(space, "grid", SIZE, 1);
    assert_ok(stow_copy_async(exit_queue, stow_alloc(space, "forgotten", SIZE), exit_block, SIZE));
}

TEST(release_and_leak_report_work_after_runtime_shutdown)
{
    const char *const settings[] = {"", "STOWAGE_POOL=off", nullptr};
    const process_result run = run_scenario(clean_up_after_runtime_shutdown->name, settings);
    assert_exit(run, 0);
    ck_assert_str_eq(run.out, "STOW_ERR_UNAVAILABLE STOW_OK STOW_OK");
    assert_contains(run.err, "\"forgotten\" (sycl:1000)");
    assert_not_contains(run.err, "grid");
}
