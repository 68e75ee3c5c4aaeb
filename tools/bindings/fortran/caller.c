/* Fortran has no equivalent of __builtin_return_address, so the procedures of the module call this function. */

/*
 * Returns the return address of the caller. Reading two frames up is safe, because the build keeps frame pointers here
 * and in the module, and inlines neither.
 */
#pragma GCC diagnostic ignored "-Wframe-address"
const void *stow_fortran_caller(void)
{
    return __builtin_return_address(1);
}
