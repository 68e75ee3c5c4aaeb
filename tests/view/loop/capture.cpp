// A listed view that a lambda captures by value stays valid after its STOW_FOR loop.
#include <functional>
#include <stowage/view.h>
#include <vector>

using reader_list = std::vector<std::function<int()>>;

static void add_readers(reader_list &callbacks, stow_view v)
{
    STOW_FOR((i, 0, 2), STOW_USE(int, v), { callbacks.emplace_back([=] { return STOW_AT(int, v, i); }); });
}

int main()
{
    int rows[][2] = {{1, 2}, {3, 4}};
    reader_list callbacks;
    for (int *row : rows)
        add_readers(callbacks, STOW_VIEW(int, row, 2));

    int digits = 0;
    for (const auto &read : callbacks)
        digits = 10 * digits + read();
    return digits == 1234 ? 0 : 1;
}
