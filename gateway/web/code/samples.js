// For each tab, the Python that runs as it stands and gives what the tab just gave.

import { RATE } from "../audio/pcm.js";
import { showCode } from "./panel.js";
import { invocation, literal, Raw } from "./python.js";

/** A tab sends a seed, so that its code can make the same take. */
export const randomSeed = () => Math.floor(Math.random() * 2 ** 31);

export function showSpeechSample({ seed, subtitles, ...fields }, format) {
  const whole = invocation("audio.speech.create", { ...fields, response_format: format }, { seed, stream: false });
  const events = invocation("audio.speech.create", { ...fields, stream_format: "sse" }, { seed, subtitles });
  const audio = `
speech = ${whole}
speech.write_to_file("speech.${format}")`;
  const cues = `

# Subtitles come as an event. With the same seed, they fit the file above.
events = ${events}
for line in events.iter_lines():
    if line and (event := json.loads(line.removeprefix("data: ")))["type"] == "speech.subtitles.done":
        pathlib.Path("speech.${subtitles}").write_text(event["text"], encoding="utf-8")`;
  showCode("speech", subtitles ? audio + cues : audio);
}

export function showTranscribeSample({ num_speakers, ...fields }) {
  const speaker = fields.response_format === "diarized_json" ? "segment.speaker, " : "";
  const code = `
transcript = ${invocation("audio.transcriptions.create", fields, { num_speakers })}
for segment in transcript.segments:
    print(segment.start, ${speaker}segment.text.strip())`;
  showCode("transcribe", code, [fields.file]);
}

export function showVoiceSample(fields) {
  const code = `voice = ${invocation("audio.voices.create", fields)}\nprint(voice.id)`;
  showCode("voices", code, fields.audio_sample && [fields.audio_sample]);
}

/** `sources` has the file behind each content part that came from one. */
export function showChatSample({ stream, audio, ...settings }, history, sources) {
  const files = [];
  const written = (part) => {
    if (!sources.has(part)) return part;
    // Every pasted picture has the same name.
    const { name } = sources.get(part);
    const isTaken = files.some((file) => file.name === name);
    files.push(new File([sources.get(part)], isTaken ? `${files.length}-${name}` : name));
    const data = `base64.b64encode(${literal(files.at(-1))}.read()).decode()`;
    if (part.type === "input_audio") return { ...part, input_audio: { data: new Raw(data), format: "wav" } };
    return { ...part, [part.type]: { url: new Raw(`"data:;base64," + ${data}`) } };
  };
  const messages = history.map(({ role, content }) => ({ role, content: content.map?.(written) ?? content }));
  const asked = (more) => invocation("chat.completions.create", { ...settings, ...more, messages });
  const spoken = `
reply = ${asked({ audio: { ...audio, format: "wav" } })}
audio = reply.choices[0].message.audio
print(audio.transcript)
pathlib.Path("reply.wav").write_bytes(base64.b64decode(audio.data))`;
  const typed = `
stream = ${asked({ stream })}
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()`;
  showCode("chat", audio ? spoken : typed, files);
}

/** The call's turns are typed here, whether they were spoken or typed in the page. */
export function showCallSample(session, turns) {
  const isSpoken = !session.output_modalities;
  const code = `
${connection(session, isSpoken)}
    # To speak a turn, send 24 kHz PCM with call.input_audio_buffer.append instead.
    for turn in ${literal(turns)}:
        content = [{"type": "input_text", "text": turn}]
        call.conversation.item.create(item={"type": "message", "role": "user", "content": content})
        call.response.create()
${indented(replies(isSpoken), 2)}
            elif event.type == "response.done":
                print()
                break`;
  showCode("call", code);
}

export function showDuplexSample(session, microphone) {
  const code = `
def speak(call):
    with wave.open(${literal(microphone.name)}) as microphone:
        while piece := microphone.readframes(${RATE / 10}):
            call.input_audio_buffer.append(audio=base64.b64encode(piece).decode())
            time.sleep(0.1)  # A full-duplex model hears in real time.
    call.close()

${connection(session, true)}
    threading.Thread(target=speak, args=[call]).start()
${indented(replies(true), 1)}`;
  showCode("call", code, [microphone]);
}

export const showModelsSample = () => showCode("workers", "for model in client.models.list():\n    print(model.id)");

function connection(session, isSpoken) {
  const connect = `client.realtime.connect(model=${literal(session.model)}) as call`;
  const update = `    call.session.update(session=${literal(session)})`;
  if (!isSpoken) return `with ${connect}:\n${update}`;
  return `with ${connect}, wave.open("call.wav", "wb") as sound:
    sound.setparams((1, 2, ${RATE}, 0, "NONE", ""))
${update}`;
}

function replies(isSpoken) {
  const words = [
    "for event in call:",
    '    if event.type == "error":',
    "        raise RuntimeError(event.error.message)",
    `    elif event.type == "response.output_${isSpoken ? "audio_transcript" : "text"}.delta":`,
    '        print(event.delta, end="", flush=True)',
  ];
  const sound = [
    '    elif event.type == "response.output_audio.delta":',
    "        sound.writeframes(base64.b64decode(event.delta))",
  ];
  return isSpoken ? [...words, ...sound] : words;
}

const indented = (lines, levels) => lines.map((line) => "    ".repeat(levels) + line).join("\n");
