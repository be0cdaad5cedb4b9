test "$(sh add.sh 2 0)" = 2
