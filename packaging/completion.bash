# shellcheck shell=bash
# Completion for PROGRAM.

_PROGRAM() {
    # A command's words, then "options", "subcommands", an option or an argument's position.
    local -A grammar=(
        # GRAMMAR
    )
    local path=PROGRAM position=0 option='' socket=() index word
    for ((index = 1; index < COMP_CWORD; ++index)); do
        word=${COMP_WORDS[index]}
        if [[ $option ]]; then
            [[ $word == = ]] && continue
            [[ $option == --socket ]] && socket=(--socket "$word")
            option=''
        elif [[ $word == -- ]]; then
            if declare -F _command_offset >/dev/null; then
                _command_offset $((index + 1))
            elif ((index + 1 == COMP_CWORD)); then
                mapfile -t COMPREPLY < <(compgen -c -- "$2")
            fi
            return
        elif [[ $word == -?* ]]; then
            [[ ${grammar["$path $word"]-} ]] && option=$word
        elif [[ ${grammar["$path $word options"]-} ]]; then
            path+=" $word"
        else
            ((++position))
        fi
    done

    local expected
    if [[ $option ]]; then
        [[ $option == --set ]] && compopt -o nospace 2>/dev/null
        expected=${grammar["$path $option"]}
    elif [[ ${COMP_WORDS[COMP_CWORD]} == = || ${COMP_WORDS[COMP_CWORD - 1]} == = ]]; then
        return 0 # This is the value in --set KEY=VALUE.
    elif [[ $2 == -* ]]; then
        expected=${grammar["$path options"]}
    else
        expected=${grammar["$path subcommands"]-${grammar["$path $position"]-${grammar["$path options"]}}}
    fi

    local source=(-W "$expected")
    case $expected in
    FILE | PATH)
        compopt -o filenames 2>/dev/null
        source=(-f)
        ;;
    DEVICE | PORT)
        source=(-W "$("$1" "${socket[@]}" device 2>/dev/null | sed -n 's/^\([[:alnum:]_-]*\): .*/\1/p')")
        ;;
    HOST) source=(-W "${URNIC_HOSTS-}") ;;
    SWITCH)
        source=(-W "$("$1" "${socket[@]}" fabric 2>/dev/null | sed -n '2,/^$/s/ .*//p')")
        ;;
    NAME) [[ $option == --interface ]] && source=(-W "$(cd /sys/class/net && compgen -d)") || return 0 ;;
    [[:upper:]]*) return 0 ;;
    esac
    mapfile -t COMPREPLY < <(compgen "${source[@]}" -- "$2")
}

complete -F _PROGRAM PROGRAM
