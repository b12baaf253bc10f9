// Reads token ids as text, and writes llama.cpp's logits for each position as float32.
// usage: llama_logits MODEL.gguf THREADS < tokens > logits
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama.h"

int main(int, char **arguments) {
    std::vector<llama_token> tokens;
    for (llama_token token; scanf("%d", &token) == 1;) tokens.push_back(token);
    const int count = tokens.size();

    llama_backend_init();
    llama_model *model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    llama_context_params options = llama_context_default_params();
    options.n_ctx = options.n_batch = count;
    options.n_threads = options.n_threads_batch = atoi(arguments[2]);
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    llama_context *context = model ? llama_init_from_model(model, options) : nullptr;

    std::vector<int8_t> wanted(count, 1);
    llama_batch batch = llama_batch_get_one(tokens.data(), count);
    batch.logits = wanted.data();
    if (!context || llama_decode(context, batch)) return 1;
    const int width = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int row = 0; row < count; row++) fwrite(llama_get_logits_ith(context, row), sizeof(float), width, stdout);
}
