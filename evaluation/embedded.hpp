// Files that the build puts into the program, each followed by a zero byte. CMakeLists.txt names them.
#pragma once

extern "C" {
extern const char eval_qwen_4b[];
extern const char eval_llama_7b[];
extern const char eval_published[];
extern const char eval_page_html[];
extern const char eval_page_script[];
extern const char eval_chart_library[];
}
