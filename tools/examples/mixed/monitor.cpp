#include <algorithm>
#include <memory>
#include <stowage/stowage.hpp>
#include <vector>

#include "parts.h"

namespace
{

using history = std::vector<double, stow::allocator<double>>;

struct monitor {
    stow::block<const double> field;
    history peaks;
};

std::unique_ptr<monitor> state;

} // namespace

void start_monitor(const double *temperature)
{
    stow::allocator<double> allocator(stow_host(), "peaks");
    state = std::make_unique<monitor>(monitor{stow::block<const double>::retain(temperature), history(allocator)});
}

double record_peak(void)
{
    stow::region region("monitor");
    auto &[field, peaks] = *state;
    return peaks.emplace_back(*std::max_element(field.data(), field.data() + field.size()));
}

void finish_monitor(void)
{
    state.reset();
}
