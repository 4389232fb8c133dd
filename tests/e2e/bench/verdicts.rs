//! What `grade` makes of other engines' files: reasons, cut-off reasoning, and several answers to one problem.

use super::*;
use crate::harness::{Finish, Outcome};

fn grade(sandbox: &Sandbox, words: &str, rows: impl IntoIterator<Item = Value>) -> Outcome {
    sandbox.write("a.jsonl", lines(rows));
    draftree(sandbox, &format!("grade {words}")).finish().expect_code(0)
}

#[test]
fn reasoning_that_a_row_says_was_cut_off_has_no_answer() {
    let usage =
        |reasoning: u32| json!({"completion_tokens": 9, "completion_tokens_details": {"reasoning_tokens": reasoning}});
    let cases = [
        (json!({"starts_in_reasoning": true}), false),
        (json!({"prompt": "<|im_start|>assistant\n<think>\n"}), false),
        (json!({"settings": {"think": true}}), false),
        (json!({"enable_thinking": true, "finish_reason": null, "stop_reason": "max_tokens"}), false),
        (json!({"usage": usage(9)}), false),
        (json!({"reasoning_content": r"Perhaps \boxed{4}"}), false),
        (json!({"reasoning": r"Perhaps \boxed{4}", "output": null}), false),
        // These were cut off in the answer itself, or not at all.
        (json!({}), true),
        (json!({"usage": usage(5)}), true),
        (json!({"reasoning_content": "Hm.", "think": true}), true),
        (json!({"think": true, "finish_reason": "stop"}), true),
    ];
    let row = |more: &Value| {
        let mut row = json!({"output": r"Perhaps \boxed{4}", "answer": 4, "finish_reason": "length"});
        row.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        row
    };
    let sandbox = Sandbox::new();
    let graded = parse(&grade(&sandbox, "math500 a.jsonl", cases.iter().map(|case| row(&case.0))).stdout);
    for (row, (more, right)) in graded.iter().zip(&cases) {
        let reason = if *right { "4 equals 4" } else { "the reasoning never ended" };
        assert_eq!([&row["correct"], &row["reason"]], [&json!(right), &json!(reason)], "{more}");
    }
    // The second row shows that this engine's prompts open the reasoning.
    let rows = [json!({}), json!({"output": r"Hm.</think>\boxed{4}"})].map(|more| row(&more));
    grade(&sandbox, "math500 a.jsonl", rows).expect_says(&["(1/2)"]);
}

#[test]
fn several_answers_to_a_problem_give_pass_at_k_and_missing_problems_are_named() {
    let sandbox = Sandbox::new();
    sandbox.write("own.jsonl", lines(["a", "b", "c", "d"].map(|id| json!({"id": id, "prompt": "?", "answer": 1}))));
    let answers = |id: &str, said: &[u8]| {
        Vec::from_iter(said.iter().map(|said| json!({"id": id, "completion": format!("\\boxed{{{said}}}")})))
    };
    grade(&sandbox, "own.jsonl a.jsonl", answers("b", &[1, 1, 0, 1])).expect_says(&[
        "75.0% on 1 problem, with 3 of 4 answers right",
        "pass@1 75.0%, pass@2 100.0%, pass@4 100.0%",
        "3 of the 4 problems of own.jsonl, which have no answer: a, c, d",
    ]);
    // Each problem weighs the same: (1/4 + 2/2) / 2. Two of the first's answers hold the right one in 3 ways of 6.
    let uneven = [answers("a", &[0, 0, 0, 1]), answers("d", &[1, 1])].concat();
    grade(&sandbox, "own.jsonl a.jsonl", uneven).expect_says(&["62.5% on 2 problems", "pass@2 75.0%\n", ": b, c"]);
    // Wilson's interval for 3 of 4 is 0.3006 to 0.9544, and repeating the same answers tells nothing new.
    for repeats in [1, 5] {
        let all = [("a", 1), ("b", 1), ("c", 0), ("d", 1)].map(|(id, said)| answers(id, &vec![said; repeats]));
        let outcome = grade(&sandbox, "own.jsonl a.jsonl", all.concat()).expect_says(&["75.0%", "interval 30.1–95.4"]);
        assert!(!outcome.stderr.contains("leaves out"), "{}", outcome.stderr);
    }
}
