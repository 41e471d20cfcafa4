# Runs FUZZER on a fresh corpus in FOLDER, where an input that fails is left.

string(REPLACE "|" ";" SEEDS "${SEEDS}")
string(REPLACE "|" ";" SEED_COMMAND "${SEED_COMMAND}")
file(REMOVE_RECURSE "${FOLDER}/corpus")
file(MAKE_DIRECTORY "${FOLDER}/corpus")
if(SEEDS)
  file(COPY ${SEEDS} DESTINATION "${FOLDER}/corpus")
endif()
if(SEED_COMMAND)
  execute_process(COMMAND ${SEED_COMMAND} "${FOLDER}/corpus" COMMAND_ERROR_IS_FATAL ANY)
endif()
execute_process(COMMAND "${FUZZER}" -seed=1 -runs=${RUNS} -timeout=60 -rss_limit_mb=2048 -verbosity=0
                        -print_final_stats=1 corpus
                WORKING_DIRECTORY "${FOLDER}" COMMAND_ERROR_IS_FATAL ANY)
