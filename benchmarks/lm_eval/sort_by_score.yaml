# For local-completions, which sends raw text, so the prompt spells out the starter's turns,
# with the empty thought that begins each of its replies.
task: sort_by_score
dataset_path: json
dataset_kwargs: {data_files: {test: benchmarks/lm_eval/sorting.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "<bos><|turn>user\nSort {{digits}}<turn|>\n<|turn>model\n<|channel>thought\n<channel|>Sorted:"
doc_to_choice: choices
doc_to_target: right
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
