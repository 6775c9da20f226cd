"""Answer a question from a folder of text files. Run: python examples/rag.py docs "How do I set an API key?"

It needs the llama-index extra. The model runs in this process, quantised, and a smaller one drafts for it.
"""

import argparse
import sys
from pathlib import Path

from llama_index.core import Document, Settings, VectorStoreIndex
from llama_index.core.node_parser import TokenTextSplitter

import openllm
from openllm.integrations.llama_index import OpenLLM, OpenLLMEmbedding


def read_documents(folder):
    documents = []
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in (".txt", ".md") and path.is_file():
            try:
                text = path.read_text("utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
            if text.strip():
                documents.append(Document(text=text, id_=str(path.relative_to(folder))))
    return documents or sys.exit(f"There is no .txt or .md file with any text in {folder}.")


def answer(llm, documents, question):
    model = OpenLLM(llm=llm, temperature=0, max_tokens=200)
    Settings.tokenizer = model.tokenize  # Or LlamaIndex would measure prompts in OpenAI's tokens.
    # The embedder takes 256 tokens, of its own kind. A rare chunk that has more is found by its start.
    splitter = TokenTextSplitter(chunk_size=160, chunk_overlap=20)
    embedder = OpenLLMEmbedding(llm=llm, truncate=True)
    index = VectorStoreIndex.from_documents(documents, embed_model=embedder, transformations=[splitter])

    response = index.as_query_engine(llm=model, similarity_top_k=3, streaming=True).query(question)
    response.print_response_stream()
    print("\n\nSources:", ", ".join(dict.fromkeys(found.node.ref_doc_id for found in response.source_nodes)))
    stats = llm.stats()
    print(f"Drafted tokens: {stats.num_draft_tokens}, accepted: {stats.num_accepted_draft_tokens}")


parser = argparse.ArgumentParser(description="Answer a question from a folder of .txt and .md files.")
parser.add_argument("folder", type=Path)
parser.add_argument("question")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--quantize", default="int8")
arguments = parser.parse_args()

try:
    with openllm.LLM(arguments.model, draft_model=arguments.draft_model, quantize=arguments.quantize) as llm:
        answer(llm, read_documents(arguments.folder.expanduser()), arguments.question)
except openllm.OpenLLMException as error:
    sys.exit(str(error))
