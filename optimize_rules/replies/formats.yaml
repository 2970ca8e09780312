# How models write their reasoning and tool calls. The first entry whose `template_has` is found in
# the model's chat template is used. ktserve/chat/reply_format.py describes the keys.

- name: granite
  template_has: <|start_of_role|>
  # Its template asks for the first, but the model writes the second, as plain text.
  call_opens: [<|tool_call|>, <tool_call>]
  call_closes: [</tool_call>]
  written_calls: '<|tool_call|>{calls}'
  tool_role: tool_response

- name: harmony
  template_has: <|channel|>
  thinking_opens: <|channel|>analysis<|message|>
  thinking_closes: <|end|>
  reasoning_key: thinking
  ignored:
    - <|start|>assistant
    - <|channel|>final<|message|>
    - <|channel|>commentary<|message|>
    - <|end|>
  answer_opens: <|channel|>final<|message|>
  call_opens: [<|channel|>commentary to=functions., <|channel|>analysis to=functions., ' to=functions.']
  call_closes: [<|call|>, <|end|>]
  header_ends: [<|message|>]
  name_in_header: '^([\w.-]+)'

- name: deepseek-dsml
  template_has: DSML
  ignored: [<｜DSML｜function_calls>, </｜DSML｜function_calls>]
  call_opens: ['<｜DSML｜invoke name="']
  call_closes: [</｜DSML｜invoke>]
  header_ends: ['">']
  parameter:
    opens: '<｜DSML｜parameter name="'
    key_ends: '">'
    closes: </｜DSML｜parameter>
    key_in_header: '^(?P<key>[^"]*)(?:" string="(?P<is_text>\w+))?'

- name: deepseek-fenced
  template_has: '```json'
  template_also_has: <｜tool▁sep｜>
  ignored: [<｜tool▁calls▁begin｜>, <｜tool▁calls▁end｜>]
  call_opens: [<｜tool▁call▁begin｜>]
  call_closes: [<｜tool▁call▁end｜>]
  header_ends: ['```json']
  name_in_header: '<｜tool▁sep｜>(.*)'
  arguments_as_text: true
  example: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"

- name: deepseek
  template_has: <｜tool▁sep｜>
  ignored: [<｜tool▁calls▁begin｜>, <｜tool▁calls▁end｜>]
  call_opens: [<｜tool▁call▁begin｜>]
  call_closes: [<｜tool▁call▁end｜>]
  header_ends: [<｜tool▁sep｜>]
  arguments_as_text: true
  example: <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜><｜tool▁calls▁end｜>

- name: kimi
  template_has: <|tool_call_argument_begin|>
  ignored: [<|tool_calls_section_begin|>, <|tool_calls_section_end|>]
  call_opens: [<|tool_call_begin|>]
  call_closes: [<|tool_call_end|>]
  header_ends: [<|tool_call_argument_begin|>]
  name_in_header: '^\s*(?:functions\.)?(.*?)(?::\d+)?\s*$'
  # The id is the only place where its template writes the function's name.
  history_id: 'functions.{name}:{number}'

- name: minimax
  template_has: <minimax:tool_call>
  ignored: [<minimax:tool_call>, </minimax:tool_call>]
  call_opens: ['<invoke name="']
  call_closes: [</invoke>]
  header_ends: ['">']
  parameter: {opens: '<parameter name="', key_ends: '">', closes: </parameter>}

- name: glm
  template_has: <arg_key>
  call_opens: [<tool_call>]
  call_closes: [</tool_call>]
  header_ends: ["\n"]
  parameter:
    opens: <arg_key>
    key_ends: <arg_value>
    closes: </arg_value>
    key_in_header: '^(?P<key>.*?)</arg_key>'

- name: qwen-coder
  template_has: <parameter=
  ignored: [<tool_call>, </tool_call>]
  call_opens: [<function=]
  call_closes: [</function>]
  header_ends: ['>']
  parameter: {opens: <parameter=, key_ends: '>', closes: </parameter>, on_own_lines: true}

- name: qwen
  template_has: <tool_call>
  call_opens: [<tool_call>]
  call_closes: [</tool_call>]

# For templates that know nothing of tools.
- name: plain
  template_has: ''
  call_opens: [<tool_call>]
  call_closes: [</tool_call>]
  written_calls: '<tool_call>{calls}</tool_call>'
  tool_role: user
