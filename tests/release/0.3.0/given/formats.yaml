# Between them, these formats use every key and every placeholder.
an envelope:
  format:
    name: enveloped
    reasoning: {open: ["<muse>\n", "<ponder>"], close: "\n</muse>\n\n"}
    text: {open: "<say>", close: "</say>"}
    calls:
      arguments: json
      section: {open: "<calls>[", close: "]</calls>"}
      envelope: '{"tool": "{name}", "input": {arguments}}'
      separator: ", "
  output: "<ponder>Hm.\n</muse>\n\n<say>Sure.</say><calls>[{\"tool\": \"f\", \"input\": {\"a\": 1}}, {\"tool\": \"f\", \"input\": {}}]</calls>"
a header, and channels:
  format:
    channels: true
    reasoning: {open: "<muse>", close: "</muse>"}
    calls:
      section: {open: "<box>", close: "</box>"}
      section_per_call: true
      open: '<use n="{index}" id="{id}" tool="{name}"{any}>'
      close: "</use>"
  output: '<muse>Hm.</muse>Sure.<muse>More.</muse><box><use n="0" id="x1" tool="f" soon>{"a": 1}</use></box>'
typed tags:
  format:
    calls:
      arguments: tags
      open: "<use tool=\"{name}\">\n"
      parameter: {open: '<input key="{key}" kind="{type}">', close: "</input>\n"}
      string_type: text
      quote: {open: "<![CDATA[", close: "]]>"}
      close: "</use>"
  output: "<use tool=\"f\">\n<input key=\"a\" kind=\"json\">1</input>\n<input key=\"s\" kind=\"text\"><![CDATA[2 < 3]]></input>\n</use>"
tags within tags:
  format:
    calls:
      arguments: tags
      open: '<use tool="{name}">'
      parameter: {open: "<in {key}>", close: "</in>"}
      item_key: item
      close: "</use>"
  output: '<use tool="f"><in items><in item>x</in><in item>y</in></in><in a>1</in></use>'
python:
  format:
    calls: {arguments: python, section: {open: "<run>[", close: "]</run>"}, open: "{name}", separator: ", "}
  output: "<run>[f(a=1, s='x'), f(items=['y'])]</run>"
literals:
  format:
    calls: {arguments: literal, open: "<run>{name}", quote: {open: "<q>", close: "<q>"}, close: "</run>"}
  output: "<run>f{a:1,s:<q>x<q>}</run>"
extended:
  format: {extends: hermes, reasoning: null, calls: {open: "<call>", close: "</call>"}}
  output: 'Sure.<call>{"name": "f", "arguments": {"a": 1}}</call>'
by name:
  format: hermes
  output: "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>"
