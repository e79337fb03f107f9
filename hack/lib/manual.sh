# shellcheck shell=bash
# Runs the commands of a page of the manual as they stand there.

# open_page FILE DIRECTORY: the directory gets a list of the commands that have been run.
open_page() { page=$1 typed_log=$2/typed; }

# Each on one line: all of an `sh` block, and what follows a prompt in a `console` block.
page_commands() {
  awk '
    /^```/ { block = substr($0, 4); next }
    command == "" && !(block == "sh" && NF) && !(block == "console" && sub(/^\$ /, "")) { next }
    { command = command $0 }
    sub(/\\$/, "", command) || /\|$/ { next }
    { print command; command = "" }' "$page" | sort -u
}

# typed TEXT: runs the one command that has this text.
typed() {
  local command
  command=$(page_commands | grep -F -- "$1") || die "$page has no command with \"$1\""
  [[ $command != *$'\n'* ]] || die "$page has several commands with \"$1\""
  echo "$command" >>"$typed_log"
  eval "$command"
}

not_typed() { comm -23 <(page_commands) <(sort -u "$typed_log"); }
