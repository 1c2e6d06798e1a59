# Runs steps on a GPU that may fault or hang, within a time limit, and keeps one report of them. Source it from bash.
#
# It needs only bash, coreutils, grep, tar and gzip. Each step is a process group of its own. The report is packed again
# before each check and every few seconds, so that even SIGKILL loses next to nothing.

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=${PYTHON:-python3}
passed=0 failed=0 skipped=0 child=
# Whether a step that runs out of time has failed.
must_finish=true
tick_seconds=2

usage() {
    echo "$1" >&2
    echo "usage: $0 [--seconds N] [--patience N] [--steps ${all_steps// /,}] [--only TEXT] [DEVICE [FOLDER]]" >&2
    exit 2
}

# start ARGUMENTS...: reads the command line over the caller's defaults for `seconds`, `folder` and `all_steps`.
start() {
    local positional=() name
    patience=20 steps=${all_steps// /,} only=
    while [ $# -gt 0 ]; do
        case $1 in
        --seconds | --patience | --steps | --only)
            [ $# -ge 2 ] || usage "$1 needs a value"
            printf -v "${1#--}" %s "$2"
            shift
            ;;
        -*) usage "there is no option $1" ;;
        *) positional+=("$1") ;;
        esac
        shift
    done
    [[ $seconds =~ ^[1-9][0-9]{0,5}$ && $patience =~ ^[1-9][0-9]{0,5}$ ]] || usage "times are whole seconds"
    [ ${#positional[@]} -le 2 ] || usage "there are too many arguments"
    for name in ${steps//,/ }; do
        [[ " $all_steps " == *" $name "* ]] || usage "there is no step $name"
    done
    device=${positional[0]:-cuda}
    folder=${positional[1]:-$folder}
    bittile=("$here/bittile" --device "$device")

    mkdir -p "$folder" && : >"$folder/summary.txt" && work=$(mktemp -d) || exit 1
    trap finish EXIT
    trap 'note FAILED "stopped by a signal"; exit 1' HUP INT TERM
    # A reader that goes away must not end the run.
    trap : PIPE

    step doctor $((2 * patience)) "${bittile[@]}" --json doctor || exit 1
    sm=$(field "$work/doctor.json" compute_capability | tr -d .)
    max_ptx=$(field "$work/doctor.json" max_ptx_version)
    note device "$(field "$work/doctor.json" name), sm_$sm, PTX up to $max_ptx"
}

# Runs the function `run_NAME` of each step that was asked for, in the order of `all_steps`.
run_steps() {
    local name
    for name in $all_steps; do
        if [[ ,$steps, == *,$name,* ]]; then "run_$name"; fi
    done
    [ "$failed" = 0 ]
}

finish() {
    stop_child
    note total "$passed passed, $failed failed, $skipped skipped; the report is $folder/report.tar.gz"
    pack
    rm -rf "$work"
}

# note WORD TEXT: one line of the summary.
note() {
    case $1 in
    ok) passed=$((passed + 1)) ;;
    FAILED) failed=$((failed + 1)) ;;
    skipped) skipped=$((skipped + 1)) ;;
    esac
    local line
    printf -v line '%-8s %3ds  %s' "$1" "$SECONDS" "$2"
    echo "$line" >>"$folder/summary.txt"
    echo "$line" 2>/dev/null
}

pack() {
    cp "$folder/summary.txt" "$work/"
    tar -C "$work" --warning=no-file-changed -czf "$folder/.report.tar.gz" .
    # Status 1 says that a step wrote to a file while tar read it.
    [ $? -gt 1 ] || mv "$folder/.report.tar.gz" "$folder/report.tar.gz"
}

# The first string value of a key in a JSON file. A GPU host may have neither jq nor Python.
field() { grep -oP "\"$2\": *\"\\K[^\"]*" "$1" | head -n 1; }

# That many percent of the whole run's time, and the time that is left.
share() { echo $((seconds * $1 / 100)); }
left() { echo $((seconds - SECONDS)); }

# Whether $python has these modules beside torch, and its torch can use the device.
has_torch() {
    local probe="import sys, torch, $1; sys.exit(not (sys.argv[1].startswith('sim:') or torch.cuda.is_available()))"
    local limit=$(($(left) < 60 ? $(left) : 60))
    [ "$limit" -gt 0 ] && timeout -s KILL "$limit" "$python" -c "$probe" "$device" 2>>"$work/python.stderr"
}

# It is never waited for: a process that is stuck in the driver may outlive SIGKILL.
stop_child() {
    [ -z "$child" ] || kill -KILL -- "-$child" 2>/dev/null
    child=
}

# watch NAME DEADLINE PATIENCE COMMAND...: runs one process, and follows the lines that `bittile --log` prints.
#
# Sets `ending` to its exit status, to `hung` if it went PATIENCE seconds without beginning or ending a check, or to
# `late`. Sets `open` to the check that it was in, and `number` and `count` to the last one's place and the total.
watch() {
    local name=$1 deadline=$2 patience=$3 suffix=txt lines line= part alive heard=$SECONDS packed=$SECONDS
    shift 3
    [[ " $* " != *" --json "* ]] || suffix=json
    # `timeout` makes the process group, and ends it even if this script is killed.
    exec {lines}< <(exec timeout -s KILL $((deadline - SECONDS + 2 * tick_seconds)) "$@" 2>&1 >>"$work/$name.$suffix" </dev/null)
    child=$! ending= open= number=0 count=0
    while [ -z "$ending" ]; do
        # Asked before the read, so that the read still gets what the process wrote last.
        kill -0 "$child" 2>/dev/null && alive=true || alive=false
        if IFS= read -r -t "$tick_seconds" -u "$lines" part; then
            follow "$name" "$line$part" && heard=$SECONDS
            line=
        else
            line+=$part
            if $alive; then sleep 0.05; else wait "$child"; ending=$?; fi
        fi
        if [ -n "$ending" ]; then
            printf %s "$line" >>"$work/$name.stderr"
        elif [ $((SECONDS - heard)) -gt "$patience" ]; then
            ending=hung
        elif [ "$SECONDS" -ge "$deadline" ]; then
            ending=late
        elif [ $((SECONDS - packed)) -ge "$tick_seconds" ]; then
            pack
            packed=$SECONDS
        fi
    done
    stop_child
    exec {lines}<&-
}

# follow NAME LINE: takes a line of standard error, and succeeds if it begins or ends a check.
follow() {
    if ! [[ $2 =~ ^(begin|ok|skipped|FAILED)\ ([0-9]+)/([0-9]+)\ (.*) ]]; then
        printf '%s\n' "$2" >>"$work/$1.stderr"
        return 1
    fi
    local word=${BASH_REMATCH[1]} text="$1 ${2#* }"
    number=${BASH_REMATCH[2]} count=${BASH_REMATCH[3]} open=
    note "$word" "$text"
    if [ "$word" = begin ]; then
        open=$text
        pack
    fi
}

out_of_time() { if $must_finish; then note FAILED "$1: out of time"; else note skipped "$1: out of time"; fi; }

deadline_in() { echo $((SECONDS + $1 < seconds ? SECONDS + $1 : seconds)); }

# step NAME SECONDS COMMAND...: a command that is one check. It has hung if it takes longer.
step() {
    local name=$1 limit=$2
    shift 2
    if [ "$limit" -le 0 ] || [ "$SECONDS" -ge "$seconds" ]; then
        out_of_time "$name"
        return 1
    fi
    note begin "$name"
    pack
    watch "$name" "$(deadline_in $((limit + 2 * tick_seconds)))" "$limit" "$@"
    case $ending in
    0) note ok "$name" ;;
    late) out_of_time "$name" ;;
    hung) note FAILED "$name: hung, and was killed after $limit s" ;;
    *) note FAILED "$name: exit status $ending: $(grep -m 1 -A 1 '^error' "$work/$name.stderr" | tr -s '\n ' ' ')" ;;
    esac
    [ "$ending" = 0 ]
}

# checks NAME SECONDS PATIENCE COMMAND...: a bittile command with numbered checks. Whichever ends the process, by a
# fault, a crash or a hang, a new one goes on from the next.
checks() {
    local name=$1 deadline patience=$3 from=1 failed_before
    deadline=$(deadline_in "$2")
    shift 3
    while [ "$SECONDS" -lt "$deadline" ]; do
        failed_before=$failed
        watch "$name" "$deadline" "$patience" "$@" --log --from "$from"
        if [ "$ending" = late ]; then
            [ -n "$open" ] && from=$number || from=$((number > 0 ? number + 1 : from))
            break
        elif [ "$ending" = hung ]; then
            note FAILED "${open:-$name}: hung, and was killed after $patience s"
        elif [ -n "$open" ] || { [ "$ending" != 0 ] && [ "$failed" = "$failed_before" ]; }; then
            note FAILED "${open:-$name}: the process ended with status $ending; see $name.stderr"
        fi
        [ "$number" -lt "$count" ] || return 0
        from=$((number + 1))
    done
    out_of_time "$name, from check $from on"
}
