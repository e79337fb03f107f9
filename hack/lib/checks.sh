# shellcheck shell=bash
# The checks of the end-to-end tests. Each runs a command, which has to succeed and to print what matches a glob.
# hack/check-checks shows that they can fail.

# Seconds that a check may wait for its value.
patience=90
# Seconds for which `stays` watches. That is longer than corepin's audit interval.
watch_for=12
passed=0

# output_matches PATTERN COMMAND...: leaves what it saw in $seen.
output_matches() {
  seen=$("${@:2}" 2>&1) || { seen="exit $?: $seen" && return 1; }
  # shellcheck disable=SC2053 # the pattern is meant as one
  [[ $seen == $1 ]]
}

count_passed() {
  passed=$((passed + 1))
  printf 'ok %4ss  %s\n' "$SECONDS" "$1"
}

# expect DESCRIPTION PATTERN COMMAND...: it has to match at some moment.
expect() {
  local deadline=$((SECONDS + patience)) seen
  until output_matches "${@:2}"; do
    ((SECONDS < deadline)) || die "$1: wanted \"$2\", and saw: $seen"
    sleep "${retry_pause:-0.5}"
  done
  count_passed "$1"
}

# at_once DESCRIPTION PATTERN COMMAND...: the first look has to match.
at_once() { patience=0 expect "$@"; }

# stays DESCRIPTION PATTERN COMMAND...: every look has to match, from now on for $watch_for seconds.
stays() {
  local start=$SECONDS seen
  while true; do
    output_matches "${@:2}" || die "$1: wanted \"$2\" throughout, and after $((SECONDS - start)) s saw: $seen"
    ((SECONDS - start < watch_for)) || break
    sleep 0.2
  done
  count_passed "$1"
}

# settles DESCRIPTION PATTERN COMMAND...: it has to match at some moment, and then to stay so.
settles() { expect "$@" && stays "  and that stays so" "${@:2}"; }

# failing COMMAND...: for a check of a command that is meant to fail.
failing() { ! "$@"; }

# lines_with REGEX COMMAND...: the matching lines of its output. Unlike with grep, none is no failure.
lines_with() {
  local output
  output=$("${@:2}") || return
  grep -E "$1" <<<"$output" || (($? == 1))
}
