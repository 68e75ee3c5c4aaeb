/* View creation while other threads relabel the block. */
#include "support.h"
#include "team.h"

#include <stowage/view.h>

static char *block;

/* Each label is one letter repeated 40 times, so a torn copy is detectable, followed by a random number. */
static void set_random_label(uint64_t *state)
{
    const uint64_t number = generate_random(state);
    char letters[41] = {0};

    memset(letters, 'a' + (int)(number % 26), 40);
    REQUIRE(stow_relabel(block, stow_labelf("%s%05u", letters, (unsigned)(number % 99991))) == STOW_OK);
}

TEST(view_creation_copies_consistent_label_during_concurrent_relabel)
{
    uint64_t state = 1;

    block = stow_alloc(stow_host(), NULL, 8);
    set_random_label(&state);
    struct thread_group *threads = start_looping_threads(3, set_random_label);

    for (int i = 0; i < 200000; i++) {
        const stow_view view = STOW_VIEW(char, block, 8);
        const char *label = view.source.label;

        REQUIRE(strlen(label) == 45 && memcmp(label, label + 1, 39) == 0);
    }
    join_threads(threads);
    stow_release(block);
}
