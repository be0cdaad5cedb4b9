ticket:
  id: sums
  files_in_scope:
    - add.sh
policy:
  on_unknown: stop
  on_conflict_with_this_file: reject_patch
unknowns:
  - overflow
