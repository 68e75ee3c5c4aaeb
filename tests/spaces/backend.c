/* Validation of a space's table of operations. */
#include "support.h"

static const size_t invalid_sizes[] = {0, sizeof(stow_space_ops) - sizeof(void *),
                                       sizeof(stow_space_ops) + sizeof(void *)};

TEST_EACH(create_rejects_any_other_struct_size, invalid_sizes)
{
    const stow_space_ops ops = {.struct_size = invalid_sizes[row], .type = STOW_MEMORY_HOST};
    assert_returns_null(stow_space_create("custom", &ops, NULL), STOW_ERR_INVALID);
    assert_contains(stow_last_message(),
                    stow_labelf("struct_size is %zu, but sizeof(stow_space_ops) is %zu", ops.struct_size, sizeof ops));
}
