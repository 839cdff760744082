#!/bin/sh
# Usage: mixed.sh SECONDS WORKERS PYTHON. Runs six real programs in turn, on each worker.
here=$(dirname "$0")
end=$(($(date +%s) + $1))
python=$3
round() {
    g++ -O2 -c "$here/catalog.cpp" -o /dev/null
    "$python" "$here/words.py"
    perl -e 'my %seen; $seen{$_ * 7919 % 50021} .= "x" for 1 .. 600000; my @keys = sort keys %seen'
    seq 200000 | sort -R | xz -3 >/dev/null
}
for _ in $(seq "$2"); do
    while [ "$(date +%s)" -lt "$end" ]; do round; done &
done
wait
