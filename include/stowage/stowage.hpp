/**
 * Stowage for C++17: an allocator, a memory resource, owning handles, a queue and a region guard.
 *
 * Labels are C strings or std::string, and are copied. A constructor's `file` and `line` default to its caller's, and
 * become the site; a wrapper can pass its own. Element types may be aligned to at most 2 MiB.
 */
#ifndef STOWAGE_STOWAGE_HPP
#define STOWAGE_STOWAGE_HPP

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <memory_resource>
#include <new>
#include <stdexcept>
#include <stowage/stowage.h>
#include <string>
#include <type_traits>
#include <utility>

namespace stow
{

/** Private implementation details. */
namespace detail
{

struct string_argument {
    string_argument(const char *string) noexcept : chars(string)
    {
    }
    string_argument(const std::string &string) noexcept : chars(string.c_str())
    {
    }
    const char *chars;
};

/* Stores the error message without allocating. */
class out_of_memory : public std::bad_alloc
{
  public:
    out_of_memory() noexcept
    {
        std::snprintf(message_, sizeof message_, "%.511s", stow_last_message());
    }
    const char *what() const noexcept override
    {
        return message_;
    }

  private:
    char message_[512];
};

inline void *require_allocation(void *data)
{
    if (!data)
        throw out_of_memory();
    return data;
}

inline stow_space *require_space(stow_space *space)
{
    if (!space)
        throw std::invalid_argument(std::string("stowage: the space is null; the last error was: ") +
                                    stow_last_message());
    return space;
}

/* The space, label and site of the blocks from one allocator or memory resource. */
class allocation_source
{
  public:
    allocation_source(stow_space *target_space, const char *label, const char *file, int line)
        : space(require_space(target_space)), site_(file ? file : "?"), line_(line)
    {
        if (stow_space_type(space) == STOW_MEMORY_DEVICE)
            throw std::invalid_argument(std::string("stowage: the host cannot address ") + stow_space_name(space) +
                                        "; use stow::block there");
        label_ = label ? label : site_ + ":" + std::to_string(line);
    }

    void *allocate(std::size_t alignment, std::size_t count, std::size_t size) const
    {
        return require_allocation(
            stow_array_alloc_at(space, label_.c_str(), alignment, count, size, site_.c_str(), line_));
    }

    stow_space *const space;

  private:
    std::string label_, site_;
    int line_;
};

} // namespace detail

/**
 * An allocator for standard containers, in a host-addressable space. Constructing one calls operator new; copying one
 * does not. Rebinding preserves the space, label and site.
 *
 * Two allocators are equal if they have the same space, regardless of label, so a container never takes ownership of
 * memory from another space, and nodes can be spliced only within one space. Move assignment and swap propagate the
 * allocator; copy assignment does not.
 */
template <class T> class allocator
{
  public:
    using value_type = T;
    using propagate_on_container_copy_assignment = std::false_type;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;
    using is_always_equal = std::false_type;

    /** Allocates on the host, with "stow::allocator" as the label and site. */
    allocator() noexcept = default;

    /** @throws std::invalid_argument if `space` is null or not host-addressable. */
    allocator(stow_space *space, detail::string_argument label, const char *file = __builtin_FILE(),
              int line = __builtin_LINE())
        : source_(std::make_shared<detail::allocation_source>(space, label.chars, file, line))
    {
    }

    /* Copy only: a moved-from container continues to use its allocator. */
    allocator(const allocator &) noexcept = default;
    allocator &operator=(const allocator &) noexcept = default;

    template <class U> allocator(const allocator<U> &other) noexcept : source_(other.source_)
    {
    }

    /** @throws std::bad_alloc, whose what() gives the cause. */
    [[nodiscard]] T *allocate(std::size_t count) const
    {
        const std::size_t size = sizeof(T); // NOLINT(bugprone-sizeof-expression): may be a pointer.
        if (source_)
            return static_cast<T *>(source_->allocate(alignof(T), count, size));
        const char *name = "stow::allocator";
        return static_cast<T *>(
            detail::require_allocation(stow_array_alloc_at(stow_host(), name, alignof(T), count, size, name, 0)));
    }

    void deallocate(T *data, std::size_t) const noexcept
    {
        stow_release_at(data, "stow::allocator", 0);
    }

    stow_space *space() const noexcept
    {
        return source_ ? source_->space : stow_host();
    }

  private:
    template <class> friend class allocator;
    std::shared_ptr<const detail::allocation_source> source_;
};

template <class T, class U> bool operator==(const allocator<T> &a, const allocator<U> &b) noexcept
{
    return a.space() == b.space();
}

template <class T, class U> bool operator!=(const allocator<T> &a, const allocator<U> &b) noexcept
{
    return !(a == b);
}

/** The std::pmr equivalent of stow::allocator. It must outlive its containers, and is equal only to itself. */
class memory_resource : public std::pmr::memory_resource
{
  public:
    /** @throws std::invalid_argument if `space` is null or not host-addressable. */
    memory_resource(stow_space *space, detail::string_argument label, const char *file = __builtin_FILE(),
                    int line = __builtin_LINE())
        : source_(space, label.chars, file, line)
    {
    }

    memory_resource(const memory_resource &) = delete;
    memory_resource &operator=(const memory_resource &) = delete;

    stow_space *space() const noexcept
    {
        return source_.space;
    }

  private:
    void *do_allocate(std::size_t bytes, std::size_t alignment) override
    {
        return source_.allocate(alignment, bytes, 1);
    }

    void do_deallocate(void *data, std::size_t, std::size_t) override
    {
        stow_release_at(data, "stow::memory_resource", 0);
    }

    bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override
    {
        return this == &other;
    }

    detail::allocation_source source_;
};

/**
 * Owns one reference to an array in any space, or is empty. A copy adds a reference to the same array. The elements are
 * never accessed, so they are uninitialized and no destructor runs on them.
 */
template <class T> class block
{
  public:
    block() noexcept = default;

    /** @throws std::bad_alloc, or std::invalid_argument if `space` is null. */
    block(stow_space *space, detail::string_argument label, std::size_t count, const char *file = __builtin_FILE(),
          int line = __builtin_LINE())
        : size_(count)
    {
        static_assert(std::is_trivially_copyable_v<T>, "a block's elements are moved as bytes");
        data_ = static_cast<T *>(detail::require_allocation(
            stow_array_alloc_at(detail::require_space(space), label.chars, alignof(T), count, sizeof(T), file, line)));
    }

    /**
     * Adds a reference to the block at `data`, such as one from C or Fortran. A null `data` returns an empty handle.
     *
     * @throws std::invalid_argument after a misuse that did not abort.
     */
    [[nodiscard]] static block retain(T *data, const char *file = __builtin_FILE(), int line = __builtin_LINE())
    {
        block result;
        stow_record record;
        result.data_ = retain_or_throw(data, file, line);
        result.size_ = stow_lookup(data, &record) ? record.size / sizeof(T) : 0;
        return result;
    }

    block(const block &other, const char *file = __builtin_FILE(), int line = __builtin_LINE())
        : data_(retain_or_throw(other.data_, file, line)), size_(other.size_)
    {
    }

    block(block &&other) noexcept
    {
        swap(other);
    }

    block &operator=(block other) noexcept
    {
        swap(other);
        return *this;
    }

    ~block()
    {
        stow_release_at(data_, "stow::block", 0);
    }

    void reset() noexcept
    {
        block().swap(*this);
    }

    /** Drops the reference in the order of `queue`, as stow_release_async() does. */
    void reset(stow_queue *queue, const char *file = __builtin_FILE(), int line = __builtin_LINE()) noexcept
    {
        if (!queue)
            return reset();
        stow_release_async_at(queue, std::exchange(data_, nullptr), file, line);
        size_ = 0;
    }

    void swap(block &other) noexcept
    {
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
    }

    T *data() const noexcept
    {
        return data_;
    }

    /** Returns the number of elements. */
    std::size_t size() const noexcept
    {
        return size_;
    }

    /** Returns the array's reference count, including references from C and Fortran. */
    std::size_t use_count() const noexcept
    {
        stow_record record;
        return stow_lookup(data_, &record) ? record.refs : 0;
    }

    explicit operator bool() const noexcept
    {
        return data_ != nullptr;
    }

  private:
    template <class> friend class async_block;

    static T *retain_or_throw(T *data, const char *file, int line)
    {
        if (data && !stow_retain_at(data, file, line))
            throw std::invalid_argument(stow_last_message());
        return data;
    }

    T *data_ = nullptr;
    std::size_t size_ = 0;
};

/**
 * Owns a stow_queue, and converts to a pointer to it. The destructor waits for pending work. On failure, member
 * functions throw std::runtime_error, whose what() gives the cause.
 */
class queue
{
  public:
    /** Creates a new stream. @throws std::invalid_argument if `space` is null. */
    explicit queue(stow_space *space) : queue_(stow_queue_create(detail::require_space(space)))
    {
        throw_if_failed(queue_ != nullptr);
    }

    /** Wraps the program's stream `native`, which must outlive the queue. */
    queue(stow_space *space, void *native) : queue_(stow_queue_wrap(detail::require_space(space), native))
    {
        throw_if_failed(queue_ != nullptr);
    }

    operator stow_queue *() const noexcept
    {
        return queue_.get();
    }

    void *native() const noexcept
    {
        return stow_queue_native(*this);
    }

    void copy(void *dst, const void *src, std::size_t size) const
    {
        throw_if_failed(stow_copy_async(*this, dst, src, size) == STOW_OK);
    }

    void fill(void *dst, int byte, std::size_t size, const char *file = __builtin_FILE(),
              int line = __builtin_LINE()) const
    {
        throw_if_failed(stow_memset_async_at(*this, dst, byte, size, file, line) == STOW_OK);
    }

    void wait() const
    {
        throw_if_failed(stow_queue_wait(*this) == STOW_OK);
    }

  private:
    struct queue_deleter {
        void operator()(stow_queue *handle) const noexcept
        {
            stow_queue_destroy(handle);
        }
    };

    static void throw_if_failed(bool succeeded)
    {
        if (!succeeded)
            throw std::runtime_error(stow_last_message());
    }

    std::unique_ptr<stow_queue, queue_deleter> queue_;
};

/** Owns an array that is allocated and released in stream order, or is empty. Move-only. The queue must outlive it. */
template <class T> class async_block
{
  public:
    async_block() noexcept = default;

    /** @throws std::bad_alloc, or std::invalid_argument if `queue` or `space` is null. */
    async_block(stow_queue *queue, stow_space *space, detail::string_argument label, std::size_t count,
                const char *file = __builtin_FILE(), int line = __builtin_LINE())
        : queue_(queue)
    {
        static_assert(std::is_trivially_copyable_v<T>, "a block's elements are moved as bytes");
        static_assert(alignof(T) <= 64, "every space aligns its blocks to 64 bytes at least");
        if (!queue)
            throw std::invalid_argument("stowage: the queue is null");
        const std::size_t size = count > SIZE_MAX / sizeof(T) ? SIZE_MAX : count * sizeof(T);
        block_.data_ = static_cast<T *>(detail::require_allocation(
            stow_alloc_async_at(queue, detail::require_space(space), label.chars, size, file, line)));
        block_.size_ = count;
    }

    async_block(async_block &&other) noexcept
    {
        swap(other);
    }

    async_block &operator=(async_block other) noexcept
    {
        swap(other);
        return *this;
    }

    ~async_block()
    {
        reset();
    }

    void reset() noexcept
    {
        block_.reset(queue_, "stow::async_block", 0);
    }

    void swap(async_block &other) noexcept
    {
        block_.swap(other.block_);
        std::swap(queue_, other.queue_);
    }

    T *data() const noexcept
    {
        return block_.data();
    }

    /** Returns the number of elements. */
    std::size_t size() const noexcept
    {
        return block_.size();
    }

    explicit operator bool() const noexcept
    {
        return static_cast<bool>(block_);
    }

  private:
    block<T> block_;
    stow_queue *queue_ = nullptr;
};

/** Keeps a region open on this thread for its lifetime. A temporary closes the region immediately. */
class region
{
  public:
    explicit region(detail::string_argument name) noexcept
    {
        stow_region_push(name.chars);
    }

    region(const region &) = delete;
    region &operator=(const region &) = delete;

    ~region()
    {
        stow_region_pop();
    }
};

} // namespace stow

#endif
