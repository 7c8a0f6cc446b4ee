# For local-chat-completions, with --apply_chat_template.
task: sort_by_chat
dataset_path: json
dataset_kwargs: {data_files: {test: benchmarks/lm_eval/sorting.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "Sort {{digits}}"
doc_to_target: "Sorted: {{choices[right]}}"
generation_kwargs: {until: ["\n"], max_gen_toks: 32}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
