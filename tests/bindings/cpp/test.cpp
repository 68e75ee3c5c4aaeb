/* Tests <stowage/stowage.hpp> with the standard containers. */
#include <stowage/stowage.hpp>

#include <list>
#include <map>
#include <optional>
#include <vector>

#include "support.h"

template <class T> using vector = std::vector<T, stow::allocator<T>>;

static stow_space *get_child_space(const char *name)
{
    return stow_space_child(stow_host(), name);
}

static stow_space *create_mock_device()
{
    mock_options options{};
    options.type = STOW_MEMORY_DEVICE;
    return get_mock_space(create_mock("gpu", options));
}

static void assert_space_and_label(const void *data, const stow_space *space, const char *label)
{
    ck_assert_ptr_eq(get_record(data).space, space);
    ck_assert_str_eq(get_record(data).label, label);
}

static void assert_site_line(const void *data, int line)
{
    ck_assert(get_record(data).site == __FILE__ ":" + std::to_string(line));
}

template <class Error, class Action> static void assert_throws(const char *expected_message, Action action)
{
    try {
        action();
    } catch (const Error &error) {
        assert_contains(error.what(), expected_message);
        return;
    }
    ck_abort_msg("nothing was thrown");
}

TEST(container_blocks_have_allocator_label_and_site)
{
    vector<int> cells(100, 7, {get_child_space("a"), "cells"});
    const int line = __LINE__ - 1;
    cells.resize(10000);
    assert_space_and_label(cells.data(), get_child_space("a"), "cells");
    assert_site_line(cells.data(), line);
    assert_live(nullptr, 10000 * sizeof(int), 1);
}

TEST(allocator_copies_its_label)
{
    std::string text(100, 'x');
    std::optional<stow::allocator<char>> first(std::in_place, stow_host(), text);
    stow::memory_resource resource(stow_host(), text);
    vector<int> cells(*first);
    first.reset();
    text.assign(100, 'y');

    cells.resize(1);
    std::pmr::vector<int> others(1, &resource);
    ck_assert_uint_eq(get_label_usage(nullptr, std::string(100, 'x').c_str()).live_count, 2);
}

TEST(allocator_defaults_to_site_label_and_host_space)
{
    vector<int> unlabelled(1, {stow_host(), static_cast<const char *>(nullptr)});
    assert_space_and_label(unlabelled.data(), stow_host(), get_record(unlabelled.data()).site);
    vector<int> default_allocated(1);
    assert_space_and_label(default_allocated.data(), stow_host(), "stow::allocator");
}

TEST(rebind_preserves_space_and_label)
{
    stow::allocator<void> nodes(get_child_space("a"), "nodes");
    std::map<int, int, std::less<>, stow::allocator<std::pair<const int, int>>> map(nodes);
    for (int key = 0; key < 10; key++)
        map[key] = key;
    auto shared = std::allocate_shared<double>(nodes, 1.0);
    ck_assert(map.get_allocator() == nodes);
    ck_assert_uint_eq(get_label_usage(get_child_space("a"), "nodes").live_count, 11);
}

TEST(copy_construction_propagates_allocator_and_assignment_does_not)
{
    vector<int> a(10, 1, {get_child_space("a"), "a"}), b({get_child_space("b"), "b"});
    vector<int> copy = a;
    b = a;
    copy[0] = 2;
    assert_space_and_label(copy.data(), get_child_space("a"), "a");
    assert_space_and_label(b.data(), get_child_space("b"), "b");
    ck_assert(b == a);
}

TEST(move_and_swap_propagate_allocator)
{
    vector<int> a(10, 1, {get_child_space("a"), "a"}), b(20, 2, {get_child_space("b"), "b"});
    const int *first = a.data();
    a.swap(b);
    ck_assert_ptr_eq(b.data(), first);
    a.resize(1000);
    assert_space_and_label(a.data(), get_child_space("b"), "b");

    a = std::move(b);
    ck_assert_ptr_eq(a.data(), first);
    a.resize(1000);
    assert_space_and_label(a.data(), get_child_space("a"), "a");
    b.assign(5, 3);
    assert_space_and_label(b.data(), get_child_space("a"), "a");
    assert_live(get_child_space("b"), 0, 0);
}

TEST(move_with_other_allocator_relocates_elements)
{
    vector<int> a(10, 1, {get_child_space("a"), "a"});
    vector<int> b(std::move(a), {get_child_space("b"), "b"});
    assert_space_and_label(b.data(), get_child_space("b"), "b");
    ck_assert_int_eq(b[9], 1);
}

TEST(splice_works_across_labels_in_one_space)
{
    std::list<int, stow::allocator<int>> a(2, 1, {stow_host(), "a"}), b(3, 2, {stow_host(), "b"});
    ck_assert(a.get_allocator() == b.get_allocator());
    a.splice(a.end(), b);
    assert_space_and_label(&a.back(), stow_host(), "b");
}

struct alignas(8192) page {
    char first;
};

struct tree {
    vector<tree> children;
};

TEST(allocator_supports_over_aligned_and_incomplete_types)
{
    stow::memory_resource resource(stow_host(), "pmr");
    for (size_t count = 1; count < 6; count++) {
        vector<page> pages(count, {stow_host(), "pages"});
        std::pmr::vector<page> others(count, &resource);
        stow::block<page> block(stow_host(), "block", count);
        for (const void *data : {pages.data(), others.data(), block.data()})
            ck_assert(stow_is_aligned(data, alignof(page)));
    }
    tree root;
    root.children.resize(3);
    assert_live(nullptr, 3 * sizeof(tree), 1);
}

TEST(allocation_failure_throws_bad_alloc_with_cause)
{
    stow::allocator<double> small(get_child_space("small"), "field");
    stow::memory_resource resource(get_child_space("small"), "field");
    stow_space_set_limit(get_child_space("small"), 100);
    capture_reports();
    assert_throws<std::bad_alloc>("field", [&] { vector<double>(100, small).clear(); });
    assert_throws<std::bad_alloc>("field", [&] { (void)resource.allocate(101); });
    assert_throws<std::bad_alloc>("u", [] { stow::block<char>(get_child_space("small"), "u", 101).reset(); });
    assert_throws<std::bad_alloc>("field", [&] { (void)small.allocate(SIZE_MAX / 8 + 2); });
    assert_status(stow_last_error(), STOW_ERR_OVERFLOW);
}

TEST(constructors_reject_null_or_device_space)
{
    using invalid_argument = std::invalid_argument;
    stow_space *gpu = create_mock_device();
    assert_throws<invalid_argument>("cannot address gpu", [&] { stow::allocator<int>(gpu, "x").space(); });
    assert_throws<invalid_argument>("cannot address gpu", [&] { stow::memory_resource(gpu, "x").space(); });
    assert_throws<invalid_argument>("hots", [] { stow::block<int>(stow_space_get("hots"), "x", 1).reset(); });
}

TEST(memory_resource_supports_nested_containers_and_zero_size)
{
    stow::memory_resource resource(get_child_space("a"), "names");
    const int line = __LINE__ - 1;
    std::pmr::vector<std::pmr::string> names(&resource);
    names.emplace_back(200, 'x');
    assert_space_and_label(names[0].data(), get_child_space("a"), "names");
    assert_site_line(names.data(), line);
    resource.deallocate(resource.allocate(0), 0);
}

TEST(block_copy_adds_reference_to_device_array)
{
    stow::block<double> a(create_mock_device(), "u", 10);
    assert_site_line(a.data(), __LINE__ - 1);
    stow::block<double> b = a, c(stow_host(), "old", 1);
    c = b;
    const auto &same = c;
    c = same;
    ck_assert_uint_eq(a.use_count(), 3);
    ck_assert_ptr_eq(c.data(), a.data());
    ck_assert_uint_eq(c.size(), 10);

    stow::block<double> d = std::move(b);
    a.reset();
    ck_assert(!a && a.size() == 0 && a.use_count() == 0);
    ck_assert_uint_eq(d.use_count(), 2);
    assert_live(nullptr, 80, 1);
}

TEST(block_retain_shares_c_allocation)
{
    double *raw = STOW_NEW(stow_host(), "raw", double, 12);
    auto retained = stow::block<const double>::retain(raw);
    capture_reports();
    assert_throws<std::invalid_argument>("raw", [&] { (void)stow::block<double>::retain(raw + 1); });
    stow_release(raw);
    ck_assert_uint_eq(retained.size(), 12);
    ck_assert_uint_eq(retained.use_count(), 1);
    ck_assert(!stow::block<int>::retain(nullptr));
}

TEST(region_closes_during_stack_unwinding)
{
    stow::region outer("outer");
    assert_throws<std::runtime_error>("outer/inner", [] {
        stow::region inner(std::string("inner"));
        throw std::runtime_error(get_record(stow::block<int>(stow_host(), "x", 1).data()).region);
    });
    stow::block<int> after(stow_host(), "x", 1);
    ck_assert_str_eq(get_record(after.data()).region, "outer");
}

TEST(async_block_follows_stream_order)
{
    stow_space *space = create_mock_device();
    const stow::queue queue(space);
    char host_buffer[2] = {};
    {
        stow::async_block<char> flux(queue, space, "flux", 100);
        assert_site_line(flux.data(), __LINE__ - 1);
        stow::async_block<char> moved = std::move(flux);
        queue.fill(moved.data(), 7, moved.size());
        queue.copy(host_buffer, moved.data() + 98, sizeof host_buffer);
        assert_live(space, 100, 1);
    }
    stow::block<int> shared(space, "shared", 1);
    shared.reset(queue);
    ck_assert(!shared && shared.size() == 0);
    assert_live(space, 0, 0);
    queue.wait();
    ck_assert(host_buffer[0] == 7 && host_buffer[1] == 7);
    assert_throws<std::bad_alloc>("overflows", [&] { stow::async_block<double>(queue, space, "huge", SIZE_MAX / 2); });
    assert_throws<std::runtime_error>("NULL", [&] { queue.fill(nullptr, 0, 1); });
}
