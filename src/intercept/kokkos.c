/* A Kokkos tool that tracks views under their labels, and the getenv hook that makes Kokkos load it. */
#include <link.h>
#include <stdio.h>

#include "intercept/intercept.h"

/* The variables that name a tool. Kokkos 3.7 and later warn about the old one, and abort if the two differ. */
#define OLD_TOOL_VARIABLE "KOKKOS_PROFILE_LIBRARY"
#define NEW_TOOL_VARIABLE "KOKKOS_TOOLS_LIBS"

/* Replaces NEXT(getenv), whose resolution could allocate while an allocator that calls getenv is still starting. */
static char *find_environment_variable(const char *name)
{
    size_t length = strlen(name);
    for (char **entry = environ; entry && *entry && length > 0; entry++)
        if (**entry == *name && strncmp(*entry, name, length) == 0 && (*entry)[length] == '=')
            return *entry + length + 1;
    return NULL;
}

/* Returns true if `module` contains the variable name `name`, and that is the one which its version of Kokkos prefers.
 */
static bool is_preferred_tool_variable(const struct module *module, void *name)
{
    const Elf64_Phdr *segment = find_module_segment(module, PT_LOAD, (uintptr_t)name);
    if (!segment)
        return false;
    const void *start = (const void *)(module->bias + segment->p_vaddr);
    bool has_new_variable = memmem(start, segment->p_memsz, NEW_TOOL_VARIABLE, sizeof NEW_TOOL_VARIABLE) != NULL;
    return has_new_variable == (strcmp(name, NEW_TOOL_VARIABLE) == 0);
}

/*
 * Returns true if `name` is the variable that the calling Kokkos prefers, and the user has set neither. `name` is a
 * string literal in Kokkos, so the other literals in its segment reveal the version.
 */
static bool is_kokkos_tool_query(const char *name)
{
    bool is_old = strcmp(name, OLD_TOOL_VARIABLE) == 0;
    if ((!is_old && strcmp(name, NEW_TOOL_VARIABLE) != 0) || find_environment_variable(OLD_TOOL_VARIABLE) ||
        find_environment_variable(NEW_TOOL_VARIABLE))
        return false;
    return for_each_module(is_preferred_tool_variable, (void *)name);
}

/* Names the shim as the Kokkos tool without changing the environment, so a script or the program can still set one. */
char *intercept_getenv(const char *name)
{
    if (likely(name[0] != 'K') || !is_kokkos_tool_query(name))
        return find_environment_variable(name);
    ensure_interceptor_started();
    return is_tracking_enabled() ? (char *)get_shim_path() : NULL;
}

void on_kokkos_init(int, uint64_t, uint32_t, void *)
{
    attribute_views_to_kokkos();
}

/* By default, Kokkos fences around every kernel while a tool is loaded. */
void get_kokkos_tool_settings(uint32_t setting_count, bool *requires_global_fencing)
{
    if (setting_count > 0)
        *requires_global_fencing = false;
}

static void track_kokkos_view(const struct kokkos_space *space, const char *label, const void *ptr, size_t size,
                              const struct site *site)
{
    stow_record underlying;
    char space_name[sizeof "kokkos " + sizeof space->name];
    (void)snprintf(space_name, sizeof space_name, "kokkos %.64s", space->name);
    if (!stow_lookup(ptr, &underlying)) {
        bool is_host = strcmp(space_name, "kokkos Host") == 0;
        track_device_block(is_host ? get_malloc_space() : get_intercepted_device_space(space_name), label, ptr, size,
                           site);
    } else if (is_intercepted_block(&underlying) && (underlying.flags & STOW_RECORD_ADOPTED)) {
        track_device_block(underlying.space, label, ptr, size, site);
    } else if (is_intercepted_block(&underlying)) {
        stow_relabel(underlying.data, label);
    }
}

void on_kokkos_allocate(struct kokkos_space space, const char *label, const void *ptr, uint64_t size)
{
    DECLARE_ENTRY_FRAME(entry);
    struct reentrancy_guard guard = enter_interceptor();
    if (should_count_call(guard))
        track_kokkos_view(&space, label && *label ? label : "(unlabelled view)", ptr, size, find_callback_site(entry));
    leave_interceptor(guard);
}

void on_kokkos_deallocate(struct kokkos_space, const char *, const void *ptr, uint64_t)
{
    struct reentrancy_guard guard = enter_interceptor();
    untrack_device_block("", ptr);
    leave_interceptor(guard);
}
