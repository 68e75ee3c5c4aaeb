#!/bin/sh
# Usage: swap-compiler.sh CLANG C|CXX "drop: FLAGS" COMPILER ARGUMENT...
# Runs CLANG instead of COMPILER. FLAGS are the user's flags for COMPILER, which clang may not support, so they
# are removed from the arguments, except for options that all compilers accept.
clang=$1 language=$2 user_flags=$3
shift 4
for argument; do
    shift
    case $argument in
    -O[0-3s] | -g | -[DUIL]* | -Wl,* | -fPI[CE] | -isystem | [!-]*) ;;
    *) case "$user_flags " in *" $argument "*) continue ;; esac ;;
    esac
    set -- "$@" "$argument"
done
[ "$language" = C ] || set -- --driver-mode=g++ "$@"
exec "$clang" "$@"
