#!/usr/bin/env bash
# Usage: check-limit.sh LIMIT COMMAND...
# Succeeds if COMMAND prints one number that is greater than 0 and at most LIMIT.
set -euo pipefail
value=$("${@:2}")
echo "$value, and at most $1 is allowed"
[[ $value =~ ^[0-9.]+$ ]]
LC_ALL=C awk -v value="$value" -v limit="$1" 'BEGIN { exit !(value > 0 && value <= limit) }'
