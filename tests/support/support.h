/* The helpers for this project's Check programs. The support library defines main(). */
#ifndef STOWAGE_TESTS_SUPPORT_H
#define STOWAGE_TESTS_SUPPORT_H

#include "blocks.h"
#include "mock.h"
#include "process.h"
#include "reports.h"
#include "spaces.h"
#include "test.h"

#endif
