//! Maths is graded by value.

use super::*;
use crate::harness::Finish;

/// Each line has an answer, `==` or `!=`, and another. Both ways round must give that verdict.
const PAIRS: &str = r"
\frac{639}{40} == 15.975
15\frac{39}{40} == \dfrac{1278}{80}
1 1/2 == 1.5
1 1/2 != 11/2
\frac 34 == .75
\frac13 != 0.333
-\frac{2}{7} != \frac{2}{7}
\sqrt{8} == 2\sqrt2
\frac{1}{\sqrt{3}} == \sqrt{3}/3
\sqrt[3]{-27} == -3
\sqrt{-4} == 2i
(1+i)^2 == 2i
3+4i != 3-4i
2^{10} == 1,024
10,\!080 == 7! \times 2
\binom{6}{2} == 15
\log_2 32 == 5
\sin\frac{\pi}{6} == 0.5
\cot x == \frac{\cos x}{\sin x}
2.5 \text{ million} == 2500000
123456789012345678 != 123456789012345679
1000000001 != 1000000002
0.0000001 != 0.0000002
\frac{1}{0} != \frac{2}{0}
(a+5)(b+2) == ab+2a+5b+10
x^2+1 != (x+1)^2
2k != 2n
x_1 != x_2
y=2x+3 == 4x-2y+6=0
y=2x+3 != y=2x-3
x=5 == 5
x=5 != y=5
1\pm\sqrt5 == 1-\sqrt5, 1+\sqrt5
\{3, 1\} == x=1 \text{ or } x=3
1,2 != 1,2,3
(1/2, 3) == \begin{pmatrix} 0.5 \\ 3 \end{pmatrix}
(1,2) != (2,1)
(12,102) != 12102
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} != \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix}
\left(3,4\right] == 3 < x \le 4
(3,4] != [3,4]
x \in [-2,\infty) == x \geq -2
(0,9)\cup(9,36) == (0,36)\setminus\{9\}
(3,\infty)\cup(-\infty,2) == x<2 \text{ or } x>3
(-\infty,2) != (2,\infty)
15\text{ cm}^2 == 15
12 km/hour == \$12.00
15^\circ == 15 \text{ degrees}
15\% == 15
15\% == 0.15
15 != 0.15
52_8 == 52
52_8 != 52_{9}
\text{(C)} == C
\text{East} == east
\text{east} != \text{seat}
−2π == -2\pi
";

fn grades(set: &str, cases: &[(String, Value, bool)]) {
    let input = lines(cases.iter().map(|(output, answer, _)| json!({"output": output, "answer": answer, "kept": [1]})));
    let outcome = Sandbox::new().command().args(["grade", set, "-"]).finish_with_input(input.as_bytes()).expect_code(0);
    let graded = parse(&outcome.stdout);
    assert!(graded.len() == cases.len() && graded.iter().all(|row| row["kept"] == json!([1])));
    let wrong: Vec<_> =
        graded.iter().zip(cases).filter(|(row, case)| row["correct"] != case.2).map(|pair| pair.1).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn answers_are_compared_by_value() {
    let cases = PAIRS.trim().lines().flat_map(|line| {
        let (left, right) = line.split_once(" == ").or(line.split_once(" != ")).unwrap();
        let case = |given, answer: &str| (format!("So $\\boxed{{{given}}}$."), answer.into(), line.contains(" == "));
        [case(left, right), case(right, left)]
    });
    grades("math500", &cases.collect::<Vec<_>>());
}

#[test]
fn the_answer_is_the_last_box_after_the_reasoning() {
    let outputs = [
        (r"\boxed{3}, or rather \boxed{4}", true),
        (r"\boxed{4}, or rather \boxed{3}", false),
        (r"<think>\boxed{3}</think> \boxed {4}", true),
        (r"\boxed{4}</think> I cannot tell.", false),
        (r"<think>Perhaps \boxed{4}", false),
        (r"$\boxed 4$", true),
        (r"\boxed{4", false),
        (r"\boxed{}", false),
        ("It is 4.", false),
        ("", false),
    ];
    grades("math500", &outputs.map(|(output, right)| (output.to_owned(), json!(4), right)));
    let deep = format!("\\boxed{{{}4{}}}", "(".repeat(100_000), ")".repeat(100_000));
    grades("math500", &[(deep, json!(4), false), (r"\boxed{10^{-7}}".into(), json!(1e-7), true)]);
}

#[test]
fn gsm8k_falls_back_on_the_last_number() {
    let outputs = [
        ("3 boxes cost $1,250.00.", true),
        ("In all...1250", true),
        ("From 1000-1250", true),
        ("It fell to -1250", false),
        ("1250, less 5", false),
        (r"\boxed{1250} in 3 days", true),
    ];
    grades("gsm8k", &outputs.map(|(output, right)| (output.to_owned(), json!("5 * 250\n#### 1,250"), right)));
}

#[test]
fn a_bad_row_is_refused_before_any_is_printed() {
    let sandbox = Sandbox::new();
    for (row, cause) in [(json!({"output": "a"}), "\"answer\""), (json!({"answer": "1"}), "\"output\"")] {
        sandbox.write("a.jsonl", lines([json!({"output": "a", "answer": "1"}), row]));
        let outcome = draftree(&sandbox, "grade math500 a.jsonl").finish().expect_refusal(&["a.jsonl line 2", cause]);
        assert_eq!(outcome.stdout, "");
    }
}
