// A plugin that leaks a block from operator new.
static void *volatile sink;

extern "C" void use_new()
{
    sink = new char[33];
    delete[] static_cast<char *>(sink);
    sink = new char[333];
    sink = nullptr;
}
